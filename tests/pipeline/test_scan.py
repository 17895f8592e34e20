"""`scan`, and the gates that keep a model mended, on a model with a closed form."""

import csv
import json
import pathlib
import shlex
import shutil
import time

import brightness
import numpy as np
import pytest
from commands import results, twinfuzz
from PIL import Image

from twinfuzz_jax import threats
from twinfuzz_jax.pipeline.stages import _measure

slow = pytest.mark.slow
NAMES = ("<a>", "=b", "c", "d")
METER = """
import numpy as np
k = np.arange(1, 5, dtype="f")
def logits(x, offset=0): return (x.mean((1, 2)) * 255 + offset) / 20 * k - k**2 / 2
def f(): return logits
def box(x): return logits(x).argmax(1)
def worse(): return lambda x: logits(x, 7)
def wrong(): return lambda x: logits(x) - 9 * (k == 4)
"""
DATA = ("--dataset=photos", "--image_size=8x8x1")
SCAN = ("scan", *DATA, "--model=meter:f")
FEW = "--threats=brightness=0.06,contrast"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
  """Classes lie 20 grey levels apart, so all but the last break if 10 are added."""
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(tmp_path)
  brightness.folders(NAMES, each=12)
  brightness.module("meter", METER)


def rows(workdir):
  with open(f"{workdir}/breaking_points.csv") as file:
    return list(csv.DictReader(file))


def test_it_finds_how_each_threat_hurts_and_each_images_mildest_fault():
  said = twinfuzz(*SCAN, f"{FEW},linf=0.05", "--workdir=w", "--export_faults=5")
  assert said.err.startswith("Loading")
  assert "Clean accuracy: 100.0% on 48 images" in said.err
  assert "What hurts most is brightness" in said.out
  entry = results("w")["models"]["model"]
  bright, contrast = entry["threats"]["brightness"], entry["threats"]["contrast"]
  assert bright["by_level"] == [1, 0.25, 0.25, 0.25, 0.25, 0.25]
  assert (bright["worst_case"], bright["images"], bright["limit"]) == (0.25, 48, 0.06)
  assert (contrast["worst_case"], contrast["levels"][3]) == (1, 0.4)
  assert entry["complete"]
  assert entry["by_eps"]["median"] == pytest.approx(10 / 255, 0.03)

  faults = rows("w")
  own = [row for row in faults if row["threat"] == "brightness"]
  assert (len(own), len(faults)) == (36, 36 + 48)
  assert {row["label"] for row in own} == {"<a>", "'=b", "c"}
  np.testing.assert_allclose([float(r["severity"]) for r in own], 10 / 255, atol=0.005)
  # The table says how to make each again, and the pictures are those very faults.
  first, threat = own[0], threats.built_in("brightness", (8, 8, 1))
  source = first["source"].removeprefix("'")
  origin = np.asarray(Image.open(f"photos/{source}"))[..., None] / np.float32(255)
  again = np.round(255 * threat.apply(origin, json.loads(first["parameters"])))
  saved = np.asarray(Image.open(f"w/breaking_points/{int(first['case']):06d}.png"))
  np.testing.assert_array_equal(saved, again[..., 0])
  assert len(list(pathlib.Path("w/breaking_points").iterdir())) == 5

  page = pathlib.Path("w/report.html").read_text()
  assert "grey levels brighter" in page and "&lt;a&gt;" in page
  mend = shlex.split(said.out.split("To mend it: ")[1].splitlines()[0])
  assert mend[:3] == ["twinfuzz", "harden", "--model=meter:f"] and mend[-1] == FEW

  on_faults = ("evaluate", *SCAN[1:], "--attacks=none", "--cases=w", "--min_cases=0.01")
  assert "scores 0.0000" in twinfuzz(*on_faults, code=1).out


def test_a_longer_limit_goes_on_and_ends_as_one_long_scan_does(monkeypatch):
  measure, clock, tried = _measure.measure, time.monotonic, []

  def slowly(job, target, part, *rest):
    found = measure(job, target, part, *rest)
    tried.append(len(part))
    return found

  monkeypatch.setattr(_measure, "measure", slowly)
  monkeypatch.setattr(time, "monotonic", lambda: clock() + 100 * len(tried))
  assert "longer --max_seconds" in twinfuzz(*SCAN, FEW, "--workdir=w").out
  found = results("w")["models"]["model"]["threats"]
  assert (found["brightness"]["images"], found["contrast"]["images"]) == (48, 16)
  twinfuzz("scan", "--workdir=w", "--max_seconds=600")
  assert tried == [16, 16, 32, 32]
  twinfuzz(*SCAN, FEW, "--workdir=whole", "--max_seconds=600")
  assert results("w")["models"].keys() == {"model"}
  assert results("w")["models"]["model"] == results("whole")["models"]["model"]
  assert rows("w") == rows("whole")


def test_a_black_box_and_unlabelled_images_are_scanned_too():
  pathlib.Path("flat").mkdir()
  for i, image in enumerate(brightness.images([0, 1, 2, 3])):
    Image.fromarray(image).save(f"flat/{i}.png")
  flags = ("scan", "--dataset=flat", DATA[1], "--black_box=meter:box", "--workdir=w")
  flags += ("--class_names=a,b,c,d",)
  assert "needs gradients" in twinfuzz(*flags, "--threats=linf", code=2).err
  said = twinfuzz(*flags, FEW).out
  assert "consistency" in said and "harden" not in said
  assert results("w")["models"]["model"]["threats"]["brightness"]["worst_case"] == 0.25


def test_a_baseline_names_the_threats_and_classes_that_fell():
  shutil.rmtree("photos")
  brightness.folders(NAMES, each=15)
  twinfuzz(*SCAN, "--threats=brightness=0.02,contrast,linf", "--workdir=before")
  gate = ("evaluate", *DATA, "--baseline=before")
  assert "Passed --baseline" in twinfuzz(*gate, "--model=meter:f").out

  said = twinfuzz(*gate, "--model=meter:worse", "--workdir=w", code=1).out
  (fall,) = results("w")["baseline"]["falls"]
  assert (fall["score"], fall["before"], fall["difference"]) == ("brightness", 1, -0.75)
  assert sorted(fall["classes"]) == ["<a> (15)", "=b (15)", "c (15)"]
  assert "brightness fell from 100.0% to 25.0%" in said
  twinfuzz(*gate, "--model=meter:worse", "--max_drop=0.75")
  twinfuzz(*gate, "--model=meter:worse", "--max_drop=0.7", code=1)

  said = twinfuzz(*gate, "--model=meter:wrong", "--min_clean=0.7", code=1).out
  assert (
    "Passed --min_clean" in said and "class d, clean fell from 100.0% to 0.0%" in said
  )
  assert "other images" in twinfuzz(*gate, *SCAN[3:], "--test_size=9", code=2).err


def test_each_threat_may_have_its_floor():
  flags = ("evaluate", *SCAN[1:], FEW, "--workdir=w")
  twinfuzz(*flags, "--min_threats=brightness=0.2,contrast=0.9")
  said = twinfuzz(*flags, "--min_threats=0.9", code=1).out
  assert "FAILED --min_threats=brightness=0.9" in said
  assert "Passed --min_threats=contrast=0.9" in said


@slow
def test_by_default_it_tries_every_camera_threat_and_the_ball():
  twinfuzz(*SCAN, "--workdir=w")
  found = results("w")["models"]["model"]["threats"]
  assert list(found) == [*threats.camera((8, 8, 1)), "linf"]
  assert found["shot_noise"]["levels"][0] is None
  assert "Time ran out" in twinfuzz(*SCAN, "--workdir=none", "--max_seconds=0").err


def test_a_small_baseline_does_not_cap_the_images_asked_for():
  score = ("evaluate", *DATA, "--model=meter:f")
  twinfuzz(*score, "--threats=brightness", "--attack_size=5", "--workdir=few")
  for name, flags, images in (("same", [], 5), ("more", ["--attack_size=20"], 20)):
    twinfuzz(*score, "--baseline=few", *flags, f"--workdir={name}", code=2)
    assert results(name)["models"]["model"]["sizes"]["white_box"] == images
