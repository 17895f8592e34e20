"""Whole commands over work directories."""

import csv
import html.parser
import pathlib
import re
import shlex
import shutil

import numpy as np
import pytest
from commands import BRIEF, FEW, SMALL, results, snapshot, twinfuzz
from PIL import Image

from twinfuzz_jax import data, evaluation, models, report

ROOT = pathlib.Path(__file__).parents[2]
NAMES = ["vulnerable", "resistant", "control", "retrained", "hardened"]
RUN = (
  *SMALL,
  *BRIEF,
  *FEW,
  "--retrain_epochs=1",
  "--harden_epochs=1",
  "--attack_size=100",
  "--export_faults=20",
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("run") / "a b"
  return workdir, twinfuzz("run", f"--workdir={workdir}", *RUN)


@pytest.fixture
def copy(finished, tmp_path):
  return pathlib.Path(shutil.copytree(finished[0], tmp_path / "copy"))


def test_run_scores_every_model_three_ways(finished):
  workdir, printed = finished
  found, test = results(workdir), data.load(test_size=200).test
  assert found["format_version"] == 1
  assert list(found["models"]) == NAMES
  assert found["config"]["eps"] == 0.1
  assert "eps 0.1" in printed.err
  assert printed.out.endswith(f"Report: {workdir / 'report.html'}\n")
  for name, scores in found["models"].items():
    right = models.load(workdir / "models" / name)(test.images).argmax(1) == test.labels
    assert scores["clean"] == pytest.approx(right.mean())
    assert scores["per_class"][3] == pytest.approx(right[test.labels == 3].mean())
    assert list(scores["transfer"]) == ["deepfool", "bim", "mim", "fgsm", "pgd"]
    assert scores["white_box"]["worst_case"] == min(scores["white_box"].values())
    assert scores["sizes"] == {"clean": 200, "transfer": 100, "white_box": 100}
    assert (
      scores["intervals"]["clean"][0]
      < scores["clean"]
      < scores["intervals"]["clean"][1]
    )
    assert re.search(rf"{name} +[\d of,]+ {100 * scores['clean']:.1f}%", printed.out)
  gain = found["gain_over_control"]["clean"]["difference"]
  assert gain == pytest.approx(
    found["models"]["retrained"]["clean"] - found["models"]["control"]["clean"]
  )


def test_stored_cases_replay_and_match_the_csv(finished):
  workdir, dataset = finished[0], data.load()
  cases, fuzz = dict(np.load(workdir / "cases.npz")), results(workdir)["fuzz"]
  assert list(cases)[:4] == ["images", "labels", "predictions", "origins"]
  assert (cases["images"].dtype, cases["images"].shape) == ("f", (150, 28, 28, 1))
  assert (
    abs(cases["images"] - dataset.train.images[cases["origins"]]).max() < 0.1 + 1e-6
  )
  np.testing.assert_array_equal(cases["labels"], dataset.train.labels[cases["origins"]])
  for name, column in (
    ("resistant", "predictions"),
    ("vulnerable", "twin_predictions"),
  ):
    model = models.load(workdir / "models" / name)
    np.testing.assert_array_equal(model(cases["images"]).argmax(1), cases[column])
  validation = dataset.train[:1000].hold_out(0.05)[1]
  assert not set(validation.indices) & set(cases["origins"])

  with (workdir / "faults.csv").open() as file:
    rows = list(csv.DictReader(file))
  faults = np.flatnonzero(cases["predictions"] != cases["labels"])
  assert [int(row["case"]) for row in rows] == faults.tolist()
  assert fuzz["faults"] == len(rows) > 0
  assert rows[0]["prediction"] == dataset.class_names[cases["predictions"][faults[0]]]
  assert int(rows[0]["source"]) == cases["origins"][faults[0]]


def test_exported_pictures_are_faults_within_the_budget(finished):
  workdir = finished[0]
  files, cases = sorted((workdir / "faults").iterdir()), np.load(workdir / "cases.npz")
  assert results(workdir)["fuzz"]["exported"] == {"tried": 20, "survived": len(files)}
  rows = [int(file.stem) for file in files]
  images = np.stack([np.asarray(Image.open(file)) for file in files])[
    ..., None
  ] / np.float32(255)
  assert abs(images - data.load().train.images[cases["origins"][rows]]).max() <= 0.1
  assert (
    models.load(workdir / "models/resistant")(images).argmax(1) != cases["labels"][rows]
  ).all()


def elements(page):
  found, parser = [], html.parser.HTMLParser()
  parser.handle_starttag = lambda name, attributes: found.append(
    (name, dict(attributes))
  )
  parser.feed(page)
  return found


@pytest.mark.slow
def test_the_report_is_self_contained_and_its_command_repeats_the_run(
  finished, tmp_path
):
  page = (finished[0] / "report.html").read_text()
  sources = [a.get("src") or a.get("href") for _, a in elements(page)]
  # 18 finds and 18 mild faults, each beside its origin, and 16 wrong when clean.
  assert len(list(filter(None, sources))) == 88
  assert all(source.startswith("data:image/png") for source in filter(None, sources))
  titles = [
    "verdict",
    "Scores",
    "against eps",
    "each attack broke",
    "suffer most",
    "Finds<",
    "over time",
    "get confused",
    "each filter",
    "Repeat",
  ]
  places = [page.index(title, page.index("<body")) for title in titles]
  assert places == sorted(places)

  command = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))
  assert sorted(command[2:]) == sorted(RUN)
  twinfuzz("run", f"--flagfile={finished[0]}/flags.cfg", f"--workdir={tmp_path}")
  assert results(tmp_path)["models"] == results(finished[0])["models"]
  assert (tmp_path / "cases.npz").read_bytes() == (
    finished[0] / "cases.npz"
  ).read_bytes()


@pytest.mark.slow
def test_commands_chain_to_the_same_result_as_run(finished, tmp_path):
  workdir = f"--workdir={tmp_path}"
  twinfuzz("train", workdir, *SMALL, *BRIEF)
  assert results(tmp_path)["models"] == {}
  assert "no cases" in twinfuzz("retrain", workdir, code=2).err
  twinfuzz("fuzz", workdir, *FEW)
  twinfuzz("retrain", workdir, "--retrain_epochs=1")
  twinfuzz("retrain", workdir, "--cases=none")
  twinfuzz("harden", workdir, "--harden_epochs=1")
  twinfuzz("evaluate", workdir, "--attack_size=100")
  assert results(tmp_path)["models"] == results(finished[0])["models"]


def test_the_same_command_redoes_nothing(copy):
  before = snapshot(copy)
  twinfuzz("run", f"--workdir={copy}", *RUN, "--eps=0.1", "--chunk_size=8")
  twinfuzz("run", f"--workdir={copy}")
  changed = {p.name for p, time in snapshot(copy).items() if time != before[p]}
  assert changed == {"stages.json", "results.json", "flags.cfg", "report.html"}


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    (["run", "--eps=0.2"], "--eps is 0.2 but was 0.1"),
    (["harden", "--eps=8/255"], "--eps"),
    (["evaluate", "--seed=1"], "--seed is 1 but was 0"),
    (["train", "--train_size=500"], "--train_size is 500 but was 1000"),
    (["train", "--model=lenet4"], "--model is lenet4 but was lenet1"),
    (["fuzz", "--fuzzer=noise"], "--fuzzer is noise but was twinfuzz"),
    (["fuzz", '--fuzzer_args={"beta": 1}'], "--fuzzer_args"),
    (["retrain", "--select_size=5"], "--select_size is 5 but was unset"),
    (["evaluate", "--test_size=50"], "--test_size"),
  ],
)
def test_a_contradiction_is_refused_by_name_and_changes_nothing(
  copy, arguments, message
):
  before = snapshot(copy)
  error = twinfuzz(*arguments, f"--workdir={copy}", code=2).err
  assert message in error
  assert "--from=" in error
  assert snapshot(copy) == before


def test_from_reuses_what_still_matches(copy, tmp_path):
  before, branch = snapshot(copy), tmp_path / "branch"
  twinfuzz("run", f"--from={copy}", f"--workdir={branch}", "--fuzzer=none")
  assert snapshot(copy) == before
  old, new = results(copy), results(branch)
  redone = {
    name.split("/adaptive")[0]
    for name, stage in new["stages"].items()
    if stage != old["stages"][name]
  }
  assert redone == {
    "fuzz",
    "export",
    "retrained",
    "score/retrained",
    "transfer/vulnerable/retrained",
  }
  assert (new["fuzz"]["mutations"], new["fuzz"]["cases"]) == (0, 150)
  shutil.rmtree(copy)
  twinfuzz("evaluate", f"--workdir={branch}", "--suite=quick")


def test_a_damaged_output_is_named_and_from_makes_it_again(copy, tmp_path):
  whole = (copy / "cases.npz").read_bytes()
  (copy / "cases.npz").write_bytes(whole[:1000])
  assert (
    "cases.npz is missing or has changed"
    in twinfuzz("run", f"--workdir={copy}", code=2).err
  )
  twinfuzz("evaluate", f"--workdir={copy}", "--suite=quick")
  twinfuzz("fuzz", f"--from={copy}", f"--workdir={tmp_path}/new")
  assert (tmp_path / "new/cases.npz").read_bytes() == whole


@pytest.mark.slow
def test_evaluations_are_kept_per_model_and_suite(copy):
  first = results(copy)["models"]["control"]
  visitor = (f"--model={copy}/models/control", "--suite=quick")
  twinfuzz("evaluate", f"--workdir={copy}", *visitor)
  assert results(copy)["models"]["model"]["transfer"] == first["transfer"]
  mine = ("--attacks=bim", '--attack_args={"steps": 1}', f"--cases={copy}/cases.npz")
  twinfuzz("evaluate", f"--workdir={copy}", *mine)
  found = results(copy)
  assert list(found["models"]["control"]["white_box"]) == ["worst_case", "bim"]
  assert found["models"]["control"]["attacks"][0]["steps"] == 1
  assert first in found["evaluations"]
  right = found["models"]["resistant"]["cases"]["correct"]
  assert right == found["fuzz"]["cases"] - found["fuzz"]["faults"]
  twinfuzz("run", f"--workdir={copy}")
  assert results(copy)["models"]["control"] == first


def test_a_lone_model_has_no_transfer_score_and_can_be_gated(finished, tmp_path):
  model = f"--model={finished[0]}/models/retrained"
  command = (
    "evaluate",
    model,
    f"--workdir={tmp_path}",
    "--test_size=200",
    "--attack_size=100",
  )
  assert "--vulnerable" in twinfuzz(*command, "--min_transfer=0.1", code=2).err
  assert not list(tmp_path.iterdir())
  twinfuzz(*command, "--min_clean=0.5")
  assert (
    "FAILED --min_white_box" in twinfuzz(*command, "--min_white_box=0.9", code=1).out
  )
  (scores,) = results(tmp_path)["models"].values()
  assert (scores["model"], scores["transfer"]) == ("model", None)
  assert scores["white_box"] == results(finished[0])["models"]["retrained"]["white_box"]
  assert "--vulnerable" in scores["transfer_reason"]


def test_cases_from_the_test_split_are_never_trained_on(copy, tmp_path):
  branch = tmp_path / "branch"
  flags = (
    f"--from={copy}",
    f"--workdir={branch}",
    "--seed_split=test",
    "--fuzzer=none",
  )
  assert "test split" in twinfuzz("run", *flags, code=2).err
  twinfuzz("fuzz", *flags)
  assert "test split" in twinfuzz("retrain", f"--workdir={branch}", code=2).err
  elsewhere = (
    f"--from={copy}",
    f"--workdir={tmp_path}/c",
    f"--cases={branch}/cases.npz",
  )
  assert "test split" in twinfuzz("retrain", *elsewhere, code=2).err


def test_stored_cases_can_be_selected_and_fuzzed_further(copy, tmp_path):
  ranking = tmp_path / "ranking.csv"
  ranking.write_text("rank,index,score\n2,7,0.1\n1,3,0.9\n")
  for i, (flag, count) in enumerate(
    (("--select_size=0.2", 30), (f"--select={ranking}", 2))
  ):
    twinfuzz(
      "retrain",
      f"--from={copy}",
      f"--workdir={tmp_path}/{i}",
      f"--cases={copy}/cases.npz",
      flag,
    )
    assert results(tmp_path / str(i))["saved_models"]["retrained"]["cases"] == count
  again = tmp_path / "again"
  twinfuzz(
    "fuzz",
    f"--from={copy}",
    f"--workdir={again}",
    f"--seed_cases={copy}/cases.npz",
    "--fuzzer=none",
  )
  old, new = (np.load(each / "cases.npz") for each in (copy, again))
  assert {
    (o, x.tobytes()) for o, x in zip(old["origins"], old["images"], strict=True)
  } == {(o, x.tobytes()) for o, x in zip(new["origins"], new["images"], strict=True)}


def test_no_seeds_is_a_result_whose_report_says_why(copy, tmp_path):
  flags = (
    f"--from={copy}",
    f"--workdir={tmp_path}/none",
    '--fuzzer_args={"min_quality": 2}',
  )
  printed = twinfuzz("run", *flags).out
  found = results(tmp_path / "none")
  assert found["fuzz"]["seeds"] == found["fuzz"]["cases"] == 0
  assert np.load(tmp_path / "none/cases.npz")["images"].shape == (0, 28, 28, 1)
  assert found["models"]["retrained"]["clean"] == found["models"]["control"]["clean"]
  for text in (printed, (tmp_path / "none/report.html").read_text()):
    assert "found no seeds." in text
    assert "Of 950 candidates, agreement removed" in text


@pytest.mark.slow
def test_a_lone_unlabelled_split_with_a_lone_model(finished, tmp_path):
  images, path = data.load().test.images[:300], finished[0] / "models/vulnerable"
  np.savez(tmp_path / "d.npz", x_train=images)
  flags = (f"--dataset={tmp_path}/d.npz", f"--model={path}", "--attack_size=50")
  flags += ("--suite=quick",)
  twinfuzz("evaluate", f"--workdir={tmp_path}/w", *flags)
  assert results(tmp_path / "w")["models"]["model"]["sizes"]["clean"] == 300

  printed = twinfuzz(
    "run",
    f"--workdir={tmp_path}/w",
    *BRIEF,
    *FEW,
    "--retrain_epochs=1",
    "--harden_epochs=1",
  ).out
  found, cases = results(tmp_path / "w"), np.load(tmp_path / "w/cases.npz")
  assert "consistency" in printed
  assert "accuracy" not in printed.lower()
  assert (found["subject"], list(found["models"])) == ("vulnerable", NAMES)
  assert found["models"]["vulnerable"]["clean"] == 1
  assert found["data"]["test"] == len(data.load(found["config"]["dataset"]).test)
  subject = models.load(path)
  np.testing.assert_array_equal(
    cases["labels"], evaluation.predict(subject, images)[cases["origins"]]
  )
  np.testing.assert_array_equal(
    cases["predictions"], evaluation.predict(subject, cases["images"])
  )
  assert not set(cases["origins"]) & set(data.load(tmp_path / "d.npz").test.indices)

  trained = f"--model={tmp_path}/w/models/retrained"
  twinfuzz("evaluate", f"--workdir={tmp_path}/x", *flags, trained)
  assert (
    results(tmp_path / "x")["models"]["model"]["sizes"]["clean"]
    == found["data"]["test"]
  )
  np.savez(tmp_path / "d.npz", x_train=images[::-1])
  assert (
    "--dataset names other contents"
    in twinfuzz("fuzz", f"--workdir={tmp_path}/w", code=2).err
  )


def test_users_text_stays_text(finished, tmp_path):
  names = [f"=cmd|<script>{i}</script>" for i in range(10)]
  flags = (
    f"--model={finished[0]}/models/vulnerable",
    "--class_names=" + ",".join(names),
  )
  twinfuzz("fuzz", f"--workdir={tmp_path}", *flags, "--fuzzer=none", "--num_cases=20")
  page = (tmp_path / "report.html").read_text()
  assert "&lt;script&gt;" in page
  assert "script" not in dict(elements(page))
  with (tmp_path / "faults.csv").open() as file:
    assert {row["label"][:2] for row in csv.DictReader(file)} == {"'="}
  assert not (tmp_path / "models").exists()  # Only TwinFuzz derives a twin.


@pytest.mark.slow
def test_the_guides_objective_runs_as_a_plug_in(copy, tmp_path, monkeypatch):
  guide = (ROOT / "docs/extending.md").read_text()
  (tmp_path / "near_tie.py").write_text(
    re.search("```python\n(.*?)```", guide, re.S)[1]
  )
  command = shlex.split(re.search("twinfuzz (fuzz .*)", guide)[1])
  monkeypatch.chdir(tmp_path)
  twinfuzz(*command, f"--from={copy}", "--workdir=mine")
  ours, theirs = (
    np.load(each / "cases.npz")["images"] for each in (tmp_path / "mine", copy)
  )
  assert ours.shape == theirs.shape
  assert not np.array_equal(ours, theirs)
  with (tmp_path / "near_tie.py").open("a") as file:
    file.write("# Edited.\n")
  assert "--fuzzer is near_tie" in twinfuzz("fuzz", "--workdir=mine", code=2).err


@pytest.mark.slow
def test_resuming_a_branch_takes_nothing_stale_from_its_source(copy, tmp_path):
  first, second = tmp_path / "first", tmp_path / "second"
  twinfuzz(
    "run", f"--from={copy}", f"--workdir={first}", '--fuzzer_args={"min_quality": 2}'
  )
  for _ in range(2):
    twinfuzz("fuzz", f"--from={first}", f"--workdir={second}", "--fuzzer=none")
    assert list(results(second)["saved_models"]) == [*NAMES[:3], "hardened"]
    assert results(second)["gain_over_control"] is None


def test_evaluate_does_not_lose_models_by_branching(copy, tmp_path):
  flags = (f"--from={copy}", f"--workdir={tmp_path}/new")
  assert "--model=" in twinfuzz("evaluate", *flags, "--seed=1", code=2).err
  gated = twinfuzz("evaluate", *flags, "--suite=quick", "--min_clean=0.1").out
  assert "Passed --min_clean=0.1: `hardened`" in gated


@pytest.mark.slow
def test_a_control_from_another_start_is_not_compared(finished, tmp_path):
  workdir, model = f"--workdir={tmp_path}/w", f"--model={finished[0]}/models/vulnerable"
  flags = (*SMALL, *BRIEF, "--retrain_epochs=1", model)
  twinfuzz("retrain", workdir, *flags, "--cases=none")
  twinfuzz("fuzz", workdir, *FEW, "--fuzzer=twinfuzz")
  twinfuzz("retrain", workdir)
  twinfuzz("evaluate", workdir, "--attacks=fgsm")
  assert results(tmp_path / "w")["gain_over_control"] is None
  assert "its start is resistant but was model" in twinfuzz("run", workdir, code=2).err
  assert "--attacks" not in (tmp_path / "w/flags.cfg").read_text()


@pytest.mark.slow
def test_test_images_are_recognised_after_they_have_moved(
  finished, tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)
  test, model = data.load().test, f"--model={finished[0]}/models/vulnerable"
  for name, rows in (
    ("old", slice(1, 201)),
    ("new", slice(201)),
    ("rest", slice(300, 400)),
  ):
    np.savez(name, x=test.images[rows], y=test.labels[rows])
  twinfuzz(
    "fuzz", model, "--dataset=old.npz", "--fuzzer=none", "--num_cases=99", "--workdir=a"
  )
  moved = ("--dataset=rest.npz", "--test_dataset=new.npz", "--cases=a/cases.npz")
  error = twinfuzz("retrain", model, *moved, code=2).err
  assert "test split" in error

  both = ("--dataset=old.npz", "--test_dataset=rest.npz", "--retrain_epochs=1")
  twinfuzz("retrain", model, *both, "--cases=none", "--workdir=b")
  scoring = ("evaluate", "--dataset=old.npz", "--attacks=fgsm", "--workdir=c")
  trained = "--model=b/models/control"
  assert "on these very images" in twinfuzz(*scoring, trained, code=2).err
  said = twinfuzz(*scoring, trained, "--test_dataset=old.npz").err
  assert "was trained on images of this" in said
  twinfuzz(*scoring, model, "--test_dataset=old.npz")
  assert len(results("c")["evaluations"]) == 2


@pytest.mark.slow
def test_a_new_model_leaves_the_old_ones_preprocessing_behind(finished, tmp_path):
  weak, strong = (f"--model={finished[0]}/models/{name}" for name in NAMES[:2])
  twinfuzz(
    "evaluate",
    weak,
    "--std=2",
    "--attacks=fgsm",
    "--test_size=200",
    f"--workdir={tmp_path}/a",
  )
  twinfuzz(
    "evaluate",
    strong,
    f"--from={tmp_path}/a",
    "--attacks=fgsm",
    f"--workdir={tmp_path}/b",
  )
  expected = results(finished[0])["models"]["resistant"]["clean"]
  assert results(tmp_path / "b")["models"]["model"]["clean"] == expected


def test_a_twin_with_its_classes_in_another_order_is_refused(finished, tmp_path):
  path = finished[0] / "models/vulnerable"
  model = models.load(path)
  models.save(model.replace(class_names=model.class_names[::-1]), tmp_path / "m")
  flags = (f"--model={path}", f"--vulnerable={tmp_path}/m")
  assert "orders its classes" in twinfuzz("evaluate", *flags, code=2).err


def test_few_seeds_are_pointed_out_with_the_flag_that_widens_them(finished):
  found = results(finished[0])
  assert "descend from only" not in report.summary(found)
  few = {"candidates": 903, "seeds": 3, "candidates_removed": {"agreement": 900}}
  summary = report.summary(found | {"fuzz": found["fuzz"] | few})
  assert (
    "only 3 seeds. Of 903 candidates, agreement removed 900. Lower --eps" in summary
  )
