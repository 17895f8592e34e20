"""IDX folders, .npz archives, and the checks on arrays."""

import gzip
import pathlib
import struct

import numpy as np
import pytest

from twinfuzz_jax import InputError, _files, data
from twinfuzz_jax.data import _load

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 6, 5, 3), np.uint8)
GREY = PIXELS[..., 0]
LABELS = np.arange(20) % 4


def idx_bytes(array):
  header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
  return header + array.astype(np.uint8).tobytes()


def write_idx(folder, pattern="{}-{}-idx{}-ubyte", splits=("train", "t10k")):
  for split, rows in zip(splits, (slice(15), slice(15, 20)), strict=False):
    for kind, array in (("images", GREY[rows]), ("labels", LABELS[rows])):
      path = folder / pattern.format(split, kind, array.ndim)
      pack = gzip.compress if path.suffix.lower() == ".gz" else bytes
      path.write_bytes(pack(idx_bytes(array)))
  return folder


def npz(folder, name="set.npz", **arrays):
  np.savez(folder / name, **arrays)
  return folder / name


def assert_holds(split, pixels, labels):
  assert split.images.dtype == np.float32 and split.labels.dtype == np.int32
  np.testing.assert_allclose(split.images, pixels / 255, atol=1e-7)
  np.testing.assert_array_equal(split.labels, labels)


@pytest.mark.parametrize(
  "pattern",
  [
    "{}-{}-idx{}-ubyte",
    "{}-{}-idx{}-ubyte.gz",
    "{}-{}.idx{}-ubyte",
    "Digits-{}-{}-idx{}-ubyte.GZ",
  ],
)
def test_idx_files_under_their_usual_names(tmp_path, pattern):
  (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by macOS")
  dataset = data.load(write_idx(tmp_path, pattern))
  assert_holds(dataset.train, GREY[:15, ..., None], LABELS[:15])
  assert_holds(dataset.test, GREY[15:, ..., None], LABELS[15:])
  assert dataset.class_names == ("0", "1", "2", "3") and dataset.whole is None


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
  "damage",
  [lambda b: b[:-9], lambda b: b[:6], lambda b: b"", lambda b: b"<!DOCTYPE html>"],
  ids=["truncated", "header", "empty", "web page"],
)
def test_a_damaged_idx_file_is_named(tmp_path, suffix, damage):
  write_idx(tmp_path, "{}-{}-idx{}-ubyte" + suffix)
  path = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
  path.write_bytes(damage(path.read_bytes()))
  with pytest.raises(InputError, match=r"t10k-images.*download it again"):
    data.load(tmp_path)


def test_an_idx_header_past_the_limit_is_refused(tmp_path):
  header = struct.pack(">4s3I", b"\0\0\x08\x03", 2**30, 28, 28)
  (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
  with pytest.raises(InputError, match="limit of 16 GiB"):
    data.load(tmp_path)


@pytest.mark.parametrize(
  ("missing", "message"),
  [("images-idx3", "no images beside it"), ("labels-idx1", "test split has no labels")],
)
def test_a_missing_idx_file_is_noticed(tmp_path, missing, message):
  (write_idx(tmp_path) / f"t10k-{missing}-ubyte").unlink()
  with pytest.raises(InputError, match=message):
    data.load(tmp_path)


def test_two_idx_sets_in_one_folder_are_ambiguous(tmp_path):
  write_idx(write_idx(tmp_path, "a-{}-{}-idx{}-ubyte"), "b-{}-{}-idx{}-ubyte")
  with pytest.raises(InputError, match="several sets"):
    data.load(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
  "keys",
  [
    ("x_train", "y_train", "x_test", "y_test"),
    ("X_train", "y_train", "X_test", "Y_test"),
    ("train_images", "train_labels", "test_images", "test_labels"),
  ],
)
def test_npz_with_both_splits(tmp_path, save, keys):
  arrays = (PIXELS[:15], LABELS[:15], PIXELS[15:], LABELS[15:])
  names = np.array(["a", "b", "c", "d", "é"])
  save(tmp_path / "set.npz", class_names=names, **dict(zip(keys, arrays, strict=True)))
  dataset = data.load(str(tmp_path / "set.npz"))
  assert_holds(dataset.train, *arrays[:2])
  assert_holds(dataset.test, *arrays[2:])
  assert dataset.class_names == tuple(names)


@pytest.mark.parametrize(
  ("arrays", "message"),
  [
    ({"arr_0": PIXELS, "arr_1": LABELS}, "named arr_0, arr_1"),
    ({"x": PIXELS, "answers": LABELS}, "named answers"),
    ({"x_train": PIXELS, "y_train": LABELS, "y_test": LABELS}, "named y_test"),
    ({"x": PIXELS, "y": LABELS, "class_names": ["a", "b"]}, "label 3, out of range"),
    ({"x_train": PIXELS, "x_test": GREY}, r"\(6, 5, 3\).*\(6, 5, 1\)"),
  ],
)
def test_npz_with_the_wrong_contents(tmp_path, arrays, message):
  with pytest.raises(InputError, match=message):
    data.load(npz(tmp_path, **arrays))


@pytest.mark.parametrize("keep", [0, 100, -30])
def test_a_truncated_npz_is_named(tmp_path, keep):
  path = npz(tmp_path, x=PIXELS, y=LABELS)
  path.write_bytes(path.read_bytes()[:keep] or b"<html>Not found</html>")
  with pytest.raises(InputError, match=r"set\.npz.*truncated"):
    data.load(path)


def test_a_pickle_in_an_npz_never_runs(tmp_path):
  class Touch:
    def __reduce__(self):
      return pathlib.Path.touch, (tmp_path / "ran",)

  with pytest.raises(InputError, match="pickled"):
    data.load(npz(tmp_path, x=PIXELS, y=np.array([Touch()] * 20)))
  assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_stored_arrays_are_mapped(tmp_path, monkeypatch, order):
  monkeypatch.setattr(_files, "_MAP_ABOVE", 1000)
  path = npz(tmp_path, y=LABELS, x=np.asarray(PIXELS, order=order))
  whole = data.load(path).whole
  assert isinstance(whole.stored.pixels, np.memmap)
  assert_holds(whole, PIXELS, LABELS)
  assert whole.source == data.from_arrays(PIXELS).source


def test_the_unpacked_limit_spares_mapped_arrays(tmp_path, monkeypatch):
  monkeypatch.setattr(_files, "_MAP_ABOVE", 1000)
  monkeypatch.setattr(_files, "MAX_UNPACKED", 1000)
  assert len(data.load(npz(tmp_path, x=PIXELS)).whole) == 20
  np.savez_compressed(tmp_path / "packed.npz", x=PIXELS)
  with pytest.raises(InputError, match="over the limit"):
    data.load(tmp_path / "packed.npz")


@pytest.mark.parametrize(
  "images",
  [
    PIXELS.astype(np.int64),
    PIXELS.astype(np.uint16),
    PIXELS.astype(np.uint16) * 257,
    (PIXELS.astype(np.uint16) * 257).astype(">u2"),
    PIXELS / 255,
    PIXELS / np.float32(255),
  ],
  ids=lambda images: f"{images.dtype}-{images.max()}",
)
def test_every_pixel_type_gives_the_same_images(images):
  assert_holds(data.from_arrays(images, LABELS), PIXELS, LABELS)


@pytest.mark.parametrize(
  ("images", "message"),
  [
    (PIXELS.astype(np.float32), "from 0 to 255.*Divide them by 255"),
    (PIXELS / 127.5 - 1, "from -1 to 1.*Undo the standardisation"),
    (PIXELS.astype(np.int32) * 2, "from 0 to 510"),
    (PIXELS // 128, "almost black"),
    (np.where(PIXELS == 7, np.nan, 0.5), "NaN"),
    (PIXELS.astype(str), "not numbers"),
    (PIXELS.reshape(20, -1), r"shape \(20, 90\)"),
    (PIXELS.transpose(0, 3, 1, 2), r"\(20, 3, 6, 5\).*`layout='nchw'`"),
  ],
  ids=range(8),
)
def test_ambiguous_pixels_get_cause_and_remedy(images, message):
  with pytest.raises(InputError, match=message):
    data.from_arrays(images)


def test_channels_first(tmp_path):
  path = npz(tmp_path, x=PIXELS.transpose(0, 3, 1, 2), y=LABELS)
  assert_holds(data.load(path, layout="nchw").whole, PIXELS, LABELS)
  with pytest.raises(InputError, match="`layout='nhwc'`"):
    data.from_arrays(PIXELS, layout="nchw")


@pytest.mark.parametrize(
  "labels",
  [
    LABELS[:, None],
    LABELS.astype(float),
    np.eye(4)[LABELS],
    np.eye(4, dtype=bool)[LABELS],
  ],
  ids=["column", "float", "one-hot", "boolean"],
)
def test_every_label_form_gives_the_same_labels(labels):
  assert_holds(data.from_arrays(PIXELS, labels), PIXELS, LABELS)


@pytest.mark.parametrize(
  ("labels", "message"),
  [
    (LABELS - 1, "Label -1 of image 0"),
    (LABELS / 2, "Label 0.5 of image 1"),
    (LABELS * 2**32, "out of range"),
    (np.full(20, np.nan), "out of range"),
    (LABELS[1:], "one label per image"),
    (np.full((20, 4), 0.25), "not one-hot"),
    (LABELS.astype(str), "class indices"),
  ],
  ids=range(7),
)
def test_bad_labels_are_refused(labels, message):
  with pytest.raises(InputError, match=message):
    data.from_arrays(PIXELS, labels)


def test_a_second_set_replaces_the_test_split(tmp_path):
  first = npz(tmp_path, "a.npz", x=PIXELS[:15], y=LABELS[:15], class_names=[*"abcd"])
  dataset = data.load(first, npz(tmp_path, "b.npz", x=PIXELS[15:], y=LABELS[15:]))
  assert_holds(dataset.train, PIXELS[:15], LABELS[:15])
  assert_holds(dataset.test, PIXELS[15:], LABELS[15:])
  with pytest.raises(InputError, match="training images themselves"):
    data.load(first, first)
  other = npz(tmp_path, "c.npz", x=PIXELS[15:], y=LABELS[15:], class_names=[*"bacd"])
  with pytest.raises(InputError, match="different classes"):
    data.load(first, other)


def test_the_bundled_sample():
  dataset = data.load()
  assert dataset.train.image_shape == (28, 28, 1) and len(dataset.class_names) == 10
  train, test = dataset.train, dataset.test
  means = np.stack([train.images[train.labels == k].mean(0).ravel() for k in range(10)])
  distances = (means**2).sum(1) - 2 * test.images.reshape(len(test), -1) @ means.T
  assert (distances.argmin(1) == test.labels).mean() > 0.6  # Labels fit the images.


@pytest.mark.parametrize(
  "keys",
  [
    "X_train y_train X_val y_val",
    "x_train y_train x_valid y_valid",
    "train_images train_labels val_images val_labels",
    "train_x train_y test_x test_y",
    "trainX trainY testX testY",
    "train_set_x train_set_y test_set_x test_set_y",
    "data target validation_data validation_targets",
  ],
)
def test_npz_keys_under_their_usual_spellings(tmp_path, keys, caplog):
  arrays = (PIXELS[:15], LABELS[:15], PIXELS[15:], LABELS[15:])
  dataset = data.load(npz(tmp_path, **dict(zip(keys.split(), arrays, strict=True))))
  assert_holds(dataset.train, *arrays[:2])
  assert_holds(dataset.test, *arrays[2:])
  assert not caplog.text


def test_arrays_that_are_not_read_are_named(tmp_path, caplog):
  rows = {"train": slice(10), "val": slice(10, 15), "test": slice(15, 20)}
  medmnist = {f"{split}_images": PIXELS[part] for split, part in rows.items()}
  medmnist |= {f"{split}_labels": LABELS[part, None] for split, part in rows.items()}
  dataset = data.load(npz(tmp_path, **medmnist, Extra=LABELS))
  assert_holds(dataset.test, PIXELS[15:], LABELS[15:])
  assert "Not using val_images, val_labels, Extra" in caplog.text
  del medmnist["test_labels"]
  assert_holds(data.load(npz(tmp_path, **medmnist)).test, PIXELS[10:15], LABELS[10:15])
  assert "Not using test_images" in caplog.text


def test_the_first_release_ignored_validation_arrays(tmp_path):
  train = {"X_train": PIXELS[:15], "y_train": LABELS[:15]}
  expected = data.load(npz(tmp_path, **train)).test.fingerprint()
  path = npz(tmp_path, **train, X_val=PIXELS[15:], y_val=LABELS[15:])
  assert _load.load_as_first_release(path, None).test.fingerprint() == expected
  assert data.load(path).whole is None


@pytest.mark.parametrize("others", [np.arange(20) % 10, np.arange(20) * 37, LABELS * 0])
def test_one_far_label_is_refused_by_its_row(tmp_path, others):
  labels = np.where(np.arange(20) == 13, 99999, others)
  with pytest.raises(InputError, match=r"row 13 .* is 99999"):
    data.load(npz(tmp_path, x=PIXELS, y=labels))
  assert data.from_arrays(PIXELS, labels).labels[13] == 99999


def test_scattered_labels_of_a_large_model_pass(tmp_path, caplog):
  for labels in (np.arange(20) * 52, np.arange(20) * 1100):
    assert_holds(data.load(npz(tmp_path, x=PIXELS, y=labels)).whole, PIXELS, labels)
  labels = np.append(LABELS[1:], 4999)
  path = npz(tmp_path, x=PIXELS, y=labels)
  assert_holds(data.load(path, model_classes=range(5000)).whole, PIXELS, labels)
  assert not caplog.text
  data.load(npz(tmp_path, x=PIXELS, y=np.append(LABELS[1:], 255)))
  assert "row 19" in caplog.text
