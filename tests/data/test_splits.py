"""The fixed ways of taking parts of a split."""

import numpy as np
import pytest

from twinfuzz_jax import InputError, data


def numbered(labels):
  """A split whose images show their own row."""
  rows = np.arange(len(labels)) / len(labels)
  return data.from_arrays(rows.reshape(-1, 1, 1), np.asarray(labels))


def test_parts_keep_images_labels_and_stored_rows_together():
  split = numbered(np.arange(50) % 7)
  part = split[10:40][np.array([5, 2, 20])]
  np.testing.assert_array_equal(part.indices, [15, 12, 30])
  np.testing.assert_array_equal(part.labels, [1, 5, 2])
  np.testing.assert_allclose(part.take(slice(1, 3)).ravel(), [12 / 50, 30 / 50])
  assert part.source == split.source


def test_first_keeps_a_mixed_order():
  split = numbered(np.arange(100) % 5)
  np.testing.assert_array_equal(split.first(7).indices, range(7))
  assert len(split.first(1000)) == len(split.first(None)) == 100
  with pytest.raises(InputError, match="one image or more"):
    split.first(0)


@pytest.mark.parametrize("domains", [1, 3])
def test_first_shuffles_a_class_order(domains):
  split = numbered(np.tile(np.repeat(np.arange(5), 100), domains))
  assert np.bincount(split.first(100).labels, minlength=5).min() >= 10
  np.testing.assert_array_equal(split.first(10).indices, split.first(100).indices[:10])


def test_hold_out_gives_each_class_its_share():
  sizes = np.array([200, 53, 11, 5, 1, 2, 1])
  split = numbered(np.random.default_rng(0).permutation(np.repeat(range(7), sizes)))
  rest, held = split.hold_out(0.2)
  assert len(held) == 55
  assert sorted([*rest.indices, *held.indices]) == list(range(len(split)))
  assert np.abs(np.bincount(held.labels, minlength=7) - sizes / 5).max() <= 1


@pytest.mark.parametrize("labels", [None, np.arange(50)])
def test_hold_out_needs_no_large_classes(labels):
  rest, held = numbered(np.zeros(50)).with_labels(labels).hold_out(0.2)
  assert (len(rest), len(held)) == (40, 10)
  expected = np.random.RandomState(0).permutation(50)[2::5]  # Work directories need it.
  np.testing.assert_array_equal(held.indices, np.sort(expected))


def test_the_fingerprint_sees_pixels_order_and_labels():
  split = numbered([0, 1, 1])
  others = [
    split[np.array([0, 2, 1])],
    split.with_labels(np.array([0, 1, 0])),
    split.with_labels(None),
    data.from_arrays(split.images / 2, split.labels),
  ]
  assert len({s.fingerprint() for s in [split, *others]}) == 5
  assert split.fingerprint() == numbered([0, 1, 1]).fingerprint()


def test_missing_or_misshapen_labels_get_a_message():
  split = numbered([0, 1, 1]).with_labels(None)
  with pytest.raises(InputError, match="no labels"):
    split.require_labels()
  with pytest.raises(InputError, match="Expected 3 labels"):
    split.with_labels(np.zeros(2))
