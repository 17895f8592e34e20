"""`prioritize`, `retrain --select` and rounds, through the command line."""

import csv
import http.server
import json
import pathlib
import re
import shlex
import sys
import threading

import numpy as np
import pytest
from commands import BRIEF, FEW, SMALL, results, twinfuzz
from PIL import Image

from twinfuzz_jax import attacks, data, evaluation, kernels, models, selection

ROOT = pathlib.Path(__file__).parents[2]
PAGE = (ROOT / "docs/selection.md").read_text()


@pytest.fixture
def folder(twins, sample, tmp_path, monkeypatch):
  """Works beside a saved model `m`, and `cases.npz` with half its images attacked."""
  monkeypatch.chdir(tmp_path)
  models.save(twins[0], "m")
  images, labels = sample.test.images.copy(), sample.test.labels
  inputs = (twins[0], images[::2], labels[::2], kernels.Budget(0.05))
  images[::2] = attacks.run(attacks.fgsm(), *inputs).images
  np.savez("cases.npz", images=images, labels=labels)
  return images, labels


def ranking(workdir):
  with open(f"{workdir}/ranking.csv", encoding="utf-8") as file:
    return list(csv.DictReader(file))


def test_a_ranking_ignores_labels_and_is_then_scored_by_them(folder, twins):
  images, labels = folder
  np.savez("bare.npz", images=images)
  flags = ("prioritize", "--model=m", "--method=deepgini")
  printed = twinfuzz(*flags, "--cases=cases.npz", "--workdir=a").out
  assert "not scored" in twinfuzz(*flags, "--cases=bare.npz", "--workdir=b").out
  assert ranking("a") == ranking("b")
  assert list(ranking("a")[0])[:3] == ["rank", "index", "score"]
  order = [int(row["index"]) for row in ranking("a")]
  assert sorted(order) == list(range(200))
  expected = selection.assess((evaluation.predict(twins[0], images) != labels)[order])
  found = results("a")["ranking"]["metrics"]
  assert found["ranking"]["rauc"] == expected.ranking.rauc > found["random"]["rauc"]
  assert f"RAUC is {expected.ranking.rauc:.3f}" in printed
  assert pathlib.Path("a/report.html").read_text().count("<img") == 24
  error = twinfuzz(*flags, "--cases=cases.npz", "--method=be_st", "--workdir=c", code=2)
  assert "reads labels" in error.err
  assert not pathlib.Path("c").exists()
  np.savez("one.npz", images=images[:1])
  assert "ranked 1 inputs of one.npz" in twinfuzz(*flags, "--cases=one.npz").out


@pytest.mark.slow
def test_a_ranking_is_never_taken_for_one_of_other_inputs(folder):
  flags = (*SMALL, "--model=m", "--workdir=w")
  twinfuzz(
    "prioritize", *flags, "--method=coverage", '--method_args={"parameter": 0.2}'
  )
  twinfuzz("fuzz", *flags, *FEW, "--fuzzer=none")
  assert "its split is unset but was test" in twinfuzz("prioritize", *flags, code=2).err
  assert (
    "ranks other inputs"
    in twinfuzz("retrain", *flags, "--select=w/ranking.csv", code=2).err
  )
  assert "--cases=" in twinfuzz("prioritize", "--from=w", "--seed=1", code=2).err
  twinfuzz("prioritize", "--from=w", "--workdir=b", "--cases=cases.npz")
  twinfuzz("retrain", "--workdir=b", "--select_size=10", "--retrain_epochs=1")
  assert (
    "fuzz"
    in json.loads(pathlib.Path("b/stages.json").read_text())["stages"]["retrained"][
      "after"
    ]
  )


def test_surprise_is_never_measured_against_the_inputs_themselves(folder):
  twinfuzz(
    "prioritize", "--model=m", "--dataset=cases.npz", "--method=dsa", "--workdir=w"
  )
  assert len(ranking("w")) == len(data.load("cases.npz").test) < 60
  assert all(float(row["score"]) > 0 for row in ranking("w"))


def test_a_folder_is_ranked_whole_with_its_file_names_as_text(folder):
  pathlib.Path("photos").mkdir()
  for i, image in enumerate(folder[0][:10]):
    Image.fromarray((255 * image[..., 0]).astype(np.uint8)).save(f"photos/=<b>{i}.png")
  pathlib.Path("my_method.py").write_text(
    re.findall("```python\n(.*?)```", PAGE, re.S)[1]
  )
  flags = shlex.split(re.search("twinfuzz prioritize.*(--method=my_method.*)", PAGE)[1])
  twinfuzz("prioritize", "--model=m", "--dataset=photos", "--workdir=w", *flags)
  assert all(row["source"] == f"'=<b>{row['index']}.png" for row in ranking("w"))
  assert len(ranking("w")) == 10
  assert "=&lt;b&gt;" in pathlib.Path("w/report.html").read_text()


@pytest.fixture
def server(twins, monkeypatch):
  """A model behind HTTP on loopback, which fails its third request."""
  seen, requests = [], iter(range(1, 10**6))

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
      body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
      if next(requests) == 3:
        return self.send_error(503)
      images = np.array(body["images"], "f")
      seen.extend(image.tobytes() for image in images)
      self.send_response(200)
      self.end_headers()
      classes = evaluation.predict(twins[0], images).tolist()
      self.wfile.write(json.dumps({"classes": classes}).encode())

    def log_message(self, *_):
      pass

  with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
    threading.Thread(target=listening.serve_forever, daemon=True).start()
    monkeypatch.setenv("MODEL_URL", f"http://127.0.0.1:{listening.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield seen
    listening.shutdown()


@pytest.mark.slow
def test_a_black_box_that_fails_midway_is_asked_only_what_is_missing(folder, server):
  wrapper = re.search("```python\n(.*?)```", PAGE, re.S)[1]
  pathlib.Path("remote.py").write_text(wrapper)
  sys.modules.pop("remote", None)
  settings = '--method_args={"surrogate": "lenet1", "mutants": 24}'
  flags = ("prioritize", "--black_box=remote:classify", "--cases=cases.npz", settings)
  error = twinfuzz(*flags, "--max_queries=240", "--workdir=x", code=2).err
  assert "Nothing was asked" in error
  assert not server

  flags += ("--max_queries=1000", "--workdir=w")
  error = twinfuzz(*flags, code=2).err
  assert "503" in error
  assert "512 earlier answers are kept" in error
  twinfuzz(*flags)
  found = results("w")["ranking"]
  assert len(set(server)) == len(server) == found["queries"] <= 1000
  assert found["facts"]["agreement"] > 0.75
  assert found["metrics"]["ranking"]["rauc"] > found["metrics"]["random"]["rauc"] + 0.08

  twinfuzz("prioritize", "--from=w", "--workdir=b", "--method=random")
  assert len(server) == found["queries"]
  error = twinfuzz("prioritize", "--from=w", "--workdir=c", "--method=dsa", code=2).err
  assert "gives only classes" in error


@pytest.mark.slow
@pytest.mark.parametrize(
  "method", ["be_st", "km_st", "fol", "loss", "deepgini", "dsa", "lsa", "coverage"]
)
def test_each_method_serves_retrain(twins, tmp_path, method):
  models.save(twins[0], tmp_path / "m")
  flags = (*SMALL, f"--model={tmp_path}/m", f"--workdir={tmp_path}/w")
  twinfuzz("fuzz", *flags, *FEW, "--fuzzer=none")
  twinfuzz(
    "retrain", *flags, f"--select={method}", "--select_size=0.2", "--retrain_epochs=1"
  )
  assert results(tmp_path / "w")["saved_models"]["retrained"]["cases"] == 30


@pytest.mark.slow
def test_rounds_stop_on_their_requirement_or_say_that_they_ran_out(
  tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)
  flags = (*SMALL, *BRIEF, *FEW, "--retrain_epochs=1", "--attacks=fgsm", "--noharden")
  flags += ("--rounds=2", "--select=km_st", "--select_size=40", "--min_clean=0.3")
  printed = twinfuzz("run", *flags, "--min_white_box=0.99", "--workdir=a").out
  assert "ran out after 2, without meeting" in printed
  made = results("a")["saved_models"]["retrained"]
  assert (made["met"], made["cases"], len(made["rounds"])) == (False, 80, 3)
  validation = data.load(train_size=1000).train.hold_out(0.05)[1]
  right = (
    evaluation.predict(models.load("a/models/retrained"), validation)
    == validation.labels
  )
  assert made["rounds"][2]["clean"] == right.mean()
  second = np.load("a/cases2.npz")
  found_on = evaluation.predict(models.load("a/models/round1"), second["images"])
  np.testing.assert_array_equal(second["predictions"], found_on)
  page = pathlib.Path("a/report.html").read_text()
  assert "Scores by round" in page
  assert "FOL by round" in page
  twinfuzz("evaluate", "--workdir=a")  # The floors of rounds are no gate.
  assert (
    "--rounds is 3 but was 2"
    in twinfuzz("run", "--workdir=a", "--rounds=3", code=2).err
  )

  easy = f"--min_white_box={made['rounds'][1]['white_box']}"
  assert "Round 1 met" in twinfuzz("run", "--from=a", "--workdir=b", easy).out
  for name, same in (("retrained", "round1"), ("control", "control1")):
    ours, theirs = (
      models.load(p).params for p in (f"b/models/{name}", f"a/models/{same}")
    )
    np.testing.assert_array_equal(ours["head/kernel"], theirs["head/kernel"])
