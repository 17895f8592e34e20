"""What the commands do untold is what the manual advises."""

import pathlib
import re
import shlex

import brightness
import numpy as np
import pytest
import threshold
from commands import results, twinfuzz
from PIL import Image
from threshold import PLAIN, model, pictures

from twinfuzz_jax import models
from twinfuzz_jax.pipeline import commands

CLEAN = ("evaluate", "--attacks=none")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def planned(command, **given):
  return commands.plan(command, given, pathlib.Path("w").absolute())


@pytest.fixture
def trained(twins):
  models.save(twins[0], "trained")
  return {"model": "trained", "train_size": 100, "test_size": 20}


@pytest.mark.parametrize("command", ["run", "evaluate"])
def test_scores_come_from_the_adaptive_suite(command, trained):
  assert {e["suite"] for e in planned(command, **trained).evaluations} == {"adaptive"}
  named = planned(command, **trained, suite="quick")
  assert {e["suite"] for e in named.evaluations} == {"quick"}


@pytest.mark.parametrize(
  ("command", "flags", "fuzzer"),
  [
    ("fuzz", {}, "hunt"),
    ("fuzz", {"vulnerable": "trained"}, "twinfuzz"),
    ("fuzz", {"fuzzer_args": {"step_size": 0.25}}, "twinfuzz"),
    ("fuzz", {"model": "lenet1"}, "twinfuzz"),
    ("run", {}, "twinfuzz"),
  ],
)
def test_a_lone_trained_model_is_hunted(command, flags, fuzzer, trained):
  job = planned(command, **trained | flags).job
  assert job.settings.fuzzer == fuzzer
  assert fuzzer != "hunt" or list(job.planned) == ["fuzz"]


def test_a_forgotten_preprocessing_stops_and_the_flags_that_it_names_work():
  flags = (*CLEAN, model(0), *pictures(60))  # It wants pixels that are centred on 0.
  error = twinfuzz(*flags, "--workdir=w", code=2).err
  assert not pathlib.Path("w").exists()
  advice = re.search(r"60 with (--mean=\S+ --std=[\d.]*\d)", error)[1]
  said = twinfuzz(*flags, *shlex.split(advice), "--workdir=w").out
  assert results("w")["models"]["model"]["clean"] == 1
  for text in (said, pathlib.Path("w/report.html").read_text()):
    assert re.search(r"Preprocessing: .*0\.5", text)
  assert "Preprocessing: " in twinfuzz(*flags, *PLAIN, "--workdir=plain").out
  assert results("plain")["models"]["model"]["clean"] == 0.5


def test_a_gain_within_chance_stops_nothing():
  twinfuzz(*CLEAN, model(0), *pictures(8))


def test_labels_from_one_are_explained():
  pixels, labels = threshold.greys(20)
  np.savez("set.npz", x=pixels, y=labels + 1)
  assert "Subtract 1" in twinfuzz(*CLEAN, model(0.5), "--dataset=set.npz", code=2).err


def test_the_advice_for_a_model_of_grey_images_works():
  source = "import jax.numpy as jnp\ndef f():\n"
  source += "  return lambda x: x.reshape(len(x), -1) @ jnp.ones((64, 2))"
  brightness.module("grey", source)
  flags = (*CLEAN, "--model=grey:f", *PLAIN, pictures(8)[0])
  error = twinfuzz(*flags, "--image_size=8", code=2).err
  twinfuzz(*flags, re.search(r"--image_size=8x8x1", error)[0])


def test_a_crop_fraction_leaves_out_the_border():
  for name, centre in (("dark", 0), ("light", 255)):
    image = np.full((16, 16), 255 - centre, np.uint8)
    image[4:12, 4:12] = centre
    pathlib.Path("photos", name).mkdir(parents=True)
    Image.fromarray(image).save(f"photos/{name}/0.png")
  flags = (*CLEAN, model(0.5), *PLAIN, "--dataset=photos", "--image_size=8x8x1")
  for fraction, clean in ((1, 0), (0.5, 1)):
    twinfuzz(*flags, f"--crop_fraction={fraction}", f"--workdir={fraction}")
    assert results(str(fraction))["models"]["model"]["clean"] == clean


def test_escape_codes_in_names_never_reach_the_terminal():
  photos = brightness.folders(["a\x1b[2J", "b\x9b31m", "c\x07"])
  flags = (*brightness.EVALUATE, photos)
  good = twinfuzz(*flags, brightness.model(range(3)), "--workdir=w")
  bad = twinfuzz(*flags, brightness.model([1, 2, 0], "other"), "--baseline=w", code=1)
  assert r"a\x1b[2J" in good.err and r"a\x1b[2J" in bad.out
  assert not re.search("[\x1b\x9b\x07]", good.out + good.err + bad.out + bad.err)
