"""How many images a score takes, and what it says about them."""

import brightness
import numpy as np
import pytest
from commands import results, twinfuzz

from twinfuzz_jax import evaluation

NAMES = ("a", "b", "c", "d")
SHAPE = "--image_size=8x8x1"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(tmp_path)
  return brightness.folders(NAMES, each=12)


def meter():
  """The flag for a model whose classes lie 20 grey levels apart, with linear logits."""
  brightness.module(
    "meter",
    "import numpy as np\nk = np.arange(1, 5, dtype='f')\ndef f():\n"
    "  return lambda x: x.mean((1, 2)) * 255 / 20 * k - k**2 / 2",
  )
  return "--model=meter:f"


def test_no_attacks_score_clean_accuracy_alone(photos):
  flags = ("evaluate", SHAPE, photos, meter(), "--attacks=none")
  shown = twinfuzz(*flags, "--workdir=a", "--min_clean=0.5")
  assert "has 100.0% accuracy on clean images (95% interval 92.6% to" in shown.out
  entry = results("a")["models"]["model"]
  assert (entry["white_box"], entry["sizes"]["white_box"]) == ({"worst_case": None}, 0)
  assert "Clean" in twinfuzz("compare", "a", "--workdir=c").out
  assert "--attacks=none" in twinfuzz(*flags, "--min_white_box=0.5", code=2).err


def test_few_images_show_their_interval_and_the_curve_fits_the_model(photos):
  flags = (*brightness.EVALUATE, photos, meter(), "--workdir=a")
  shown = twinfuzz(*flags, "--min_white_box=0.95", "--min_clean=0.5")
  assert (
    "100.0% accuracy (95% interval 92.6% to 100.0%, on only 48 images)" in shown.out
  )
  assert "Passed --min_white_box=0.95: `model` scores 1.0000, 48 of 48" in shown.out
  # Classes lie 20 grey levels apart, so 10 reach the boundary.
  curve = results("a")["models"]["model"]["by_eps"]
  np.testing.assert_allclose(curve["by_image"], 10 / 255, 0.05)
  assert curve["median"] == pytest.approx(10 / 255, 0.03)
  assert 0.01 in curve["eps"]
  assert curve["eps"][-1] == pytest.approx(10 / 255, 0.05)
  assert curve["accuracy"][-2] == 1
  assert curve["size"] == 48


def test_a_model_near_chance_is_attacked_on_few_images_unless_told(photos):
  flags = (*brightness.EVALUATE, photos, brightness.model([1, 2, 3, 0]))
  assert "at most 32 images" in twinfuzz(*flags, "--workdir=a").err
  twinfuzz(*flags, "--workdir=b", "--attack_size=40", "--min_clean=0.5", code=1)
  few, told = (results(name)["models"]["model"] for name in "ab")
  assert (few["sizes"]["white_box"], told["sizes"]["white_box"]) == (32, 40)
  assert few.keys() == told.keys()


def test_hunt_needs_no_twin_and_says_that_nothing_is_left(photos):
  flags = (SHAPE, photos, meter(), "--eps=0.05", "--workdir=a")
  shown = twinfuzz("fuzz", "--fuzzer=hunt", *flags)
  found = results("a")
  count = found["data"]["train"]
  assert shown.out.strip().startswith(f"Fuzzing broke {count} of {count} images")
  assert "until nothing was left" in shown.out
  assert list(found["stages"]) == ["fuzz"]


@pytest.mark.slow
def test_hardenings_checks_obey_the_attack_size(monkeypatch):
  sizes, evaluate = [], evaluation.evaluate

  def noting(model, split, *rest, **keywords):
    sizes.append(len(split))
    return evaluate(model, split, *rest, **keywords)

  monkeypatch.setattr(evaluation, "evaluate", noting)
  flags = ("--model=lenet1", "--train_size=400", "--epochs=1", "--harden_epochs=1")
  twinfuzz("harden", *flags, "--attack_size=7", "--workdir=a")
  assert sizes == [7] * 4  # The start and the one epoch, each checked and then scored.
  assert "already done" in twinfuzz("harden", "--attack_size=9", "--workdir=a").err
