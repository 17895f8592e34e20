"""Coverage against its definitions, and against dnn-tip."""

import jax
import numpy as np
import pytest

from twinfuzz_jax import evaluation, kernels, models
from twinfuzz_jax.evaluation import Criterion
from twinfuzz_jax.models import _neurons

RNG = np.random.default_rng(0)
EVERY = [Criterion(name) for name in ("nc", "kmnc", "nbc", "snac", "tknc")]


@pytest.mark.parametrize(
  ("name", "count"), {"lenet1": 52, "lenet4": 148, "lenet5": 268}.items()
)
def test_neuron_counts_are_the_published_ones(name, count):
  assert sum(_neurons.neuron_widths(models.create(name, (28, 28, 1), 10))) == count


def test_the_two_scalings_differ_and_a_constant_layer_is_zero():
  layer = np.array([[[0.0, 4, 3], [2, 8, 3]]], "f")
  outputs = [layer, np.full((1, 2), 7, "f")]
  np.testing.assert_allclose(kernels.neurons(outputs), [[1, 6, 3, 7, 7]])
  np.testing.assert_allclose(
    kernels.neurons(outputs, "layer"), [[1 / 8, 6 / 8, 3 / 8, 0, 0]]
  )
  np.testing.assert_allclose(
    kernels.neurons(outputs, "means"), [[0, 1, 0.4, 0, 0]], 1e-5
  )


def test_the_ends_of_a_range():
  values, low, high = np.array([[0, 1, 2, -1, 5], [0] * 5, [1, 1, 1, 1, 0]], "f")
  values[4] = 0
  assert kernels.kmnc(values, low, high, 4).tolist() == [0, 3, -1, -1, -1]
  assert kernels.nbc(values, low, high).tolist() == [-1, -1, 1, 0, -1]


def test_criteria_agree_with_dnn_tip():
  tip = pytest.importorskip("dnn_tip.neuron_coverage")
  layers = [RNG.normal(size=(30, width)).astype("f") for width in (5, 9)]
  values, low, high = (
    np.concatenate(layers, 1),
    -RNG.random(14, "f"),
    RNG.random(14, "f"),
  )
  pairs = [
    (kernels.nc(values, 0.3), tip.NAC(0.3)),
    (kernels.kmnc(values, low, high, 7), tip.KMNC([low], [high], 7)),
    (kernels.nbc(values, low, high), tip.NBC([low], [high], [0 * low], 0)),
    (kernels.snac(values, high), tip.SNAC([high], [0 * low], 0)),
    (kernels.tknc(values, (5, 9), 2), tip.TKNC(2)),
  ]
  for bits, method in pairs:
    theirs = method(layers)[1].reshape(30, 14, -1)
    np.testing.assert_array_equal(bits[..., None] == np.arange(theirs.shape[2]), theirs)


@pytest.mark.parametrize("width", [1, 2, 9])
def test_cover_matches_a_loop_over_rows(width):
  covered, mask = RNG.random((40, width)) < 0.3, RNG.random(25) < 0.7
  bits = np.where(RNG.random((25, 40)) < 0.1, RNG.integers(0, width, (25, 40)), -1)
  table, gains = jax.jit(kernels.cover)(covered, bits, mask)
  for row, gain, counts in zip(bits, gains, mask, strict=True):
    before = covered.sum()
    covered[np.flatnonzero(row >= 0), row[row >= 0]] |= counts
    assert gain == covered.sum() - before
  np.testing.assert_array_equal(table, covered)


@pytest.mark.slow
def test_coverage_ignores_order_and_chunks_and_its_profile_has_no_corners(
  twins, sample
):
  model, split = twins[0], sample.train[:300]
  ranges = evaluation.neuron_ranges(model, split)
  shares = evaluation.coverage(model, split, EVERY, ranges)
  assert shares[2:4] == [0, 0]
  other = evaluation.coverage(model, split[::-1], EVERY, ranges, chunk_size=7)
  assert other == pytest.approx(shares, abs=1e-3)
  assert min(evaluation.coverage(model, sample.test, EVERY, ranges)) > 0
  assert evaluation.coverage(model, split[:1], EVERY, ranges)[4] == 6 * 3 / 52
