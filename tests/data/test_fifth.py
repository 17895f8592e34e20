"""An image's own content decides its side of a lone split."""

import hashlib
import pathlib
import shutil

import numpy as np
import pytest
import threshold

from twinfuzz_jax import data


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def sides(name, **keywords):
  dataset = data.load(name, **keywords)
  return [{row.tobytes() for row in s.images} for s in (dataset.train, dataset.test)]


def test_the_side_follows_from_a_hash_of_the_file():
  threshold.pictures(200)
  test = data.load("photos").test
  expected = {
    path.relative_to("photos").as_posix()
    for path in pathlib.Path("photos").rglob("*.png")
    if int(hashlib.sha256(path.read_bytes()).hexdigest(), 16) < 2**256 / 5
  }
  for dataset in (
    data.load("photos", on_demand=True),
    data.load("photos", image_size=(4, 4)),
  ):
    np.testing.assert_array_equal(dataset.test.indices, test.indices)
  assert {test.stored.names[row] for row in test.indices} == expected
  assert 20 < len(expected) < 60


def test_names_labels_and_copies_move_no_picture():
  threshold.pictures(100)
  before = sides("photos")
  pathlib.Path("photos/other").mkdir()
  for i, path in enumerate(sorted(pathlib.Path("photos").glob("*/*.png"))[::2]):
    (shutil.copy if i % 2 else shutil.move)(path, f"photos/other/{-i}.png")
  assert sides("photos") == before


@pytest.mark.parametrize("seed", range(5))
def test_other_rows_and_labels_move_no_row(seed):
  rng = np.random.default_rng(seed)
  pixels, labels = threshold.greys(300)
  np.savez("all.npz", x=pixels, y=labels)
  rows = rng.integers(300, size=rng.integers(1, 300))
  np.savez("some.npz", x=pixels[rows], y=rng.integers(3, size=len(rows)))
  assert all(map(set.issubset, sides("some.npz"), sides("all.npz")))


def test_a_single_image_loads():
  np.savez("one.npz", x=np.zeros((1, 8, 8), np.uint8), y=[0])
  assert sorted(map(len, sides("one.npz"))) == [0, 1]
