"""The gate's rules, on counts and on simulated pairs of models."""

import numpy as np
import pytest
from scipy import stats

from twinfuzz_jax import evaluation
from twinfuzz_jax.evaluation import Accuracy, Change


def share_passed(fall, trials=4000, images=200, threats=16, disagreement=0.2):
  """The first threat's score truly falls by `fall`; the others are unchanged."""
  rng, passed = np.random.default_rng(0), 0
  for _ in range(trials):
    verdicts = []
    for true in (fall, *[0] * (threats - 1)):
      odds = ((disagreement + true) / 2, (disagreement - true) / 2, 1 - disagreement)
      lost, gained, _ = rng.multinomial(images, odds).tolist()
      change = Change(images, images // 2, lost, gained)
      verdicts.append(evaluation.score_verdict(change, 0.1, threats + 1))
    passed += evaluation.overall(verdicts) == "passed"
  return passed / trials


def test_a_true_fall_of_twenty_points_hardly_ever_passes():
  assert share_passed(0.2) < 0.02


def test_an_equally_good_model_nearly_always_passes():
  assert share_passed(0) > 0.9


@pytest.mark.parametrize(
  ("images", "lost", "gained", "max_drop", "verdict"),
  [
    (210, 40, 4, 0.1, "failed"),  # From 91.4% to 74.3%.
    (100, 30, 19, 0, "failed"),  # Within chance, but over ten points.
    (99, 30, 19, 0, "undecided"),
    (100, 10, 0, 0.1, "passed"),  # Exactly the limit.
    (100, 11, 0, 0.1, "failed"),
    (1000, 30, 0, 0, "failed"),  # Small, but beyond chance.
    (1000, 30, 0, 0.05, "passed"),
    (1000, 30, 25, 0, "passed"),
    (200, 30, 0, 0.2, "passed"),
    (0, 0, 0, 0, "undecided"),
    (1, 0, 0, 0, "undecided"),
    (49, 0, 20, 0, "undecided"),
    (50, 0, 0, 0, "passed"),
    (20, 20, 0, 0.1, "failed"),  # Few images can fail a model.
    (60, 15, 10, 0, "undecided"),
  ],
)
def test_a_score(images, lost, gained, max_drop, verdict):
  change = Change(images, lost, lost, gained)
  assert evaluation.score_verdict(change, max_drop, tests=17) == verdict


def test_a_class_fails_only_beyond_chance():
  assert evaluation.class_verdict(Change(100, 50, 30, 19), 0, 7) == "passed"
  assert evaluation.class_verdict(Change(30, 30, 15, 0), 0.1, 7) == "failed"
  assert evaluation.class_verdict(Change(30, 30, 15, 0), 0.5, 7) == "passed"


def test_a_floor_is_undecided_where_wilsons_interval_reaches_ten_points_below():
  rng = np.random.default_rng(0)
  for size in rng.integers(1, 150, 200).tolist():
    correct, floor = int(rng.integers(size // 2, size + 1)), rng.uniform(0.4, 1)
    low = stats.binomtest(correct, size).proportion_ci(method="wilson").low
    met = "undecided" if low <= floor - 0.1 else "passed"
    expected = met if correct / size >= floor else "failed"
    assert evaluation.floor_verdict(Accuracy(correct, size), floor) == expected


def test_losing_one_more_image_never_helps():
  order, rng = ["passed", "undecided", "failed"], np.random.default_rng(0)
  for images in rng.integers(1, 300, 100).tolist():
    gained, max_drop = int(rng.integers(images // 3 + 1)), rng.choice([0, 0.02, 0.1])
    changes = (Change(images, n, n, gained) for n in range(images - gained + 1))
    ranks = [order.index(evaluation.score_verdict(c, max_drop, 5)) for c in changes]
    assert ranks == sorted(ranks)


def test_the_images_that_are_asked_for_decide():
  assert evaluation.images_for_score(Change(12, 12, 0, 0), 0, 1) == 50
  needed = evaluation.images_for_floor(Accuracy(5, 5), 0.9)
  verdicts = [evaluation.floor_verdict(Accuracy(n, n), 0.9) for n in range(5, 40)]
  assert needed == 5 + verdicts.index("passed")
