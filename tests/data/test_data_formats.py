"""CIFAR's batches, SVHN's files and TensorFlow Datasets."""

import functools
import http.server
import json
import shutil
import struct
import sys
import threading
import types

import numpy as np
import pytest
import scipy.io
from PIL import Image

from twinfuzz_jax import InputError, data
from twinfuzz_jax.data._formats import _tfds

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
LABELS = np.arange(30) % 10
NAMES = tuple(f"class {i}" for i in range(10))


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


def assert_holds(split, rows, labels=LABELS):
  np.testing.assert_array_equal(np.rint(split.images * 255), PIXELS[rows])
  np.testing.assert_array_equal(split.labels, labels[rows])


def write_batch(path, rows, *labels):
  records = (
    bytes(int(label[i]) for label in labels)
    + b"".join(PIXELS[i, :, :, c].tobytes() for c in range(3))
    for i in rows
  )
  path.parent.mkdir(parents=True, exist_ok=True)
  path.write_bytes(b"".join(records))


def test_cifar10(tmp_path):
  folder = tmp_path / "cifar/cifar-10-batches-bin"
  for i, name in enumerate(["data_batch_1", "data_batch_2", "test_batch"]):
    write_batch(folder / f"{name}.bin", range(10 * i, 10 * i + 10), LABELS)
  (folder / "batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")
  for name in (folder, folder.parent):
    dataset = data.load(name)
    assert_holds(dataset.train, slice(20))
    assert_holds(dataset.test, slice(20, 30))
    assert dataset.class_names == NAMES and not data.holds_pictures(name)
  assert_holds(data.load(folder / "test_batch.bin").whole, slice(20, 30))


def test_cifar100_has_the_fine_labels(tmp_path):
  fine = 99 - np.arange(30)
  write_batch(tmp_path / "train.bin", range(20), LABELS, fine)
  write_batch(tmp_path / "test.bin", range(20, 30), LABELS, fine)
  dataset = data.load(tmp_path)
  assert_holds(dataset.test, slice(20, 30), fine)
  assert len(dataset.class_names) == 100


@pytest.mark.parametrize("content", [b"", bytes(3072), b"<html>".ljust(3073)], ids=len)
def test_a_damaged_batch_is_named(tmp_path, content):
  (tmp_path / "data_batch_1.bin").write_bytes(content)
  with pytest.raises(InputError, match=r"data_batch_1\.bin.*truncated"):
    data.load(tmp_path)


def test_pickled_cifar_points_to_the_binary_version(tmp_path):
  (tmp_path / "data_batch_1").touch()
  with pytest.raises(InputError, match=r"pickled.*binary version"):
    data.load(tmp_path)


def write_svhn(path, rows, **changes):
  digits = np.where(LABELS == 0, 10, LABELS)[rows, None].astype(np.uint8)
  arrays = {"X": np.stack(PIXELS[rows], -1), "y": digits, **changes}
  scipy.io.savemat(path, arrays, do_compression=True)
  return path


def test_svhn_calls_zero_ten(tmp_path):
  write_svhn(tmp_path / "train_32x32.mat", slice(20))
  test = write_svhn(tmp_path / "test_32x32.mat", slice(20, 30))
  dataset = data.load(tmp_path)
  assert_holds(dataset.train, slice(20))
  assert_holds(dataset.test, slice(20, 30))
  assert dataset.class_names == tuple("0123456789")
  assert_holds(data.load(test).whole, slice(20, 30))


@pytest.mark.parametrize("keep", [0, 60, 140, 5000, -5])
def test_a_damaged_mat_is_named(tmp_path, keep):
  path = write_svhn(tmp_path / "train_32x32.mat", slice(20))
  path.write_bytes(path.read_bytes()[:keep] or b"<html>" * 50)
  with pytest.raises(InputError, match=r"train_32x32\.mat"):
    data.load(path)


@pytest.mark.parametrize(
  ("changes", "message"),
  [({"X": np.eye(3)}, "not SVHN's"), ({"y": np.arange(11)}, "run from 0 to 10")],
)
def test_other_mat_files_are_refused(tmp_path, changes, message):
  with pytest.raises(InputError, match=message):
    data.load(write_svhn(tmp_path / "other.mat", slice(11), **changes))


@pytest.fixture(scope="module")
def tfds():
  pytest.importorskip("importlib_resources")
  pytest.importorskip("array_record")
  return _tfds._import_tfds()


@pytest.fixture(scope="module")
def builder(tfds):
  class TinyPictures(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    url = None

    def _info(self):
      features = {
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "coarse_label": tfds.features.ClassLabel(num_classes=2),
        "label": tfds.features.ClassLabel(names=NAMES),
      }
      return tfds.core.DatasetInfo(
        builder=self,
        features=tfds.features.FeaturesDict(features),
        supervised_keys=("image", "label"),
        disable_shuffling=True,
      )

    def _split_generators(self, dl_manager):
      if self.url:
        dl_manager.download(self.url)
      return {
        "train": self._generate_examples(range(20), LABELS),
        "validation": self._generate_examples(range(20, 30), LABELS),
        "test": self._generate_examples(range(5), [-1] * 5),
      }

    def _generate_examples(self, rows, labels):
      for i in rows:
        image = Image.fromarray(PIXELS[i])
        yield i, {"image": image, "coarse_label": 1, "label": int(labels[i])}

  return TinyPictures


@pytest.fixture(scope="module")
def original(builder, tfds, tmp_path_factory):
  made = builder(data_dir=tmp_path_factory.mktemp("tfds"), file_format="array_record")
  made.download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
  )
  return made.data_dir


@pytest.fixture
def prepared(original, tmp_path):
  return shutil.copytree(original, tmp_path / "tfds/copy/1.0.0")


def to_tfrecord(folder):
  for path in list(folder.glob("*.array_record-*")):
    records = _tfds._array_records(path)
    framed = b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records)
    path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(framed)
    path.unlink()
  info = folder / "dataset_info.json"
  info.write_text(info.read_text().replace("array_record", "tfrecord"))


def assert_is_tiny_pictures(dataset):
  assert_holds(dataset.train, slice(20))
  assert_holds(dataset.test, slice(20, 30))
  assert dataset.class_names == NAMES


@pytest.mark.parametrize("tfrecord", [False, True])
def test_a_prepared_folder_gives_its_raw_images(prepared, tfrecord, monkeypatch):
  monkeypatch.setitem(sys.modules, "tensorflow", None)
  if tfrecord:
    to_tfrecord(prepared)
  for name in (prepared, prepared.parent, "copy", "copy:1.*.*"):
    assert_is_tiny_pictures(data.load(name))
    assert data.holds_pictures(name)


def test_a_name_is_prepared_on_first_use(builder, tmp_path):
  dataset = data.load("tiny_pictures")
  assert_is_tiny_pictures(dataset)
  assert (tmp_path / "tfds/tiny_pictures/1.0.0/dataset_info.json").exists()


@pytest.mark.parametrize("tfrecord", [False, True])
@pytest.mark.parametrize("keep", [None, 0, 5, 5000])
def test_a_damaged_shard_is_named(prepared, tfrecord, keep):
  if tfrecord:
    to_tfrecord(prepared)
  (path,) = prepared.glob("*-train.*-00001-of-00002")
  content = path.read_bytes()
  path.unlink()
  if keep is not None:
    path.write_bytes(content[:keep])
  with pytest.raises(InputError, match=r"train\.\w+-00001-of-00002"):
    data.load(prepared)


def test_a_prepared_folder_imports_nothing(prepared, tmp_path, monkeypatch):
  (tmp_path / "own_features.py").touch()
  monkeypatch.syspath_prepend(tmp_path)
  features = json.loads((prepared / "features.json").read_text())
  features["featuresDict"]["features"]["own"] = {"pythonClassName": "own_features.Own"}
  (prepared / "features.json").write_text(json.dumps(features))
  assert_is_tiny_pictures(data.load("copy"))
  assert "own_features" not in sys.modules


def test_features_in_the_older_form(prepared):
  def write(**kinds):
    content = {key: {"type": f"tfds.{kind}"} for key, kind in kinds.items()}
    top = {"type": "tfds.FeaturesDict", "content": content}
    (prepared / "features.json").write_text(json.dumps(top))

  write(image="Image", label="ClassLabel")
  assert_is_tiny_pictures(data.load(prepared))
  write(image="Image")
  assert data.load(prepared).train.labels is None
  write(text="Text", label="ClassLabel")
  with pytest.raises(InputError, match=r"text \(Text\).*one Image"):
    data.load(prepared)


def test_a_failed_download_gets_a_message(builder, tmp_path, monkeypatch):
  handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(builder, "url", f"http://127.0.0.1:{server.server_port}/gone")
    try:
      with pytest.raises(InputError, match=r"tiny_pictures failed.*404.*local copy"):
        data.load("tiny_pictures")
    finally:
      server.shutdown()
  assert _tfds.prepared(tmp_path / "tfds/tiny_pictures") is None


@pytest.fixture
def no_builders(tfds, monkeypatch):
  """Stops a stock data set before it could start a download."""

  def refuse(*args, **kwargs):
    raise ConnectionError("offline")

  monkeypatch.setattr(tfds, "builder", refuse)


def test_a_stock_name_without_tensorflow(no_builders, monkeypatch):
  monkeypatch.setitem(sys.modules, "tensorflow", None)
  with pytest.raises(InputError, match="pip install tensorflow"):
    data.load("mnist")
  for name in ("mnsit", "data/mnist", "huggingface:mnist", "./mnist"):
    with pytest.raises(InputError, match="does not exist, and TFDS has none"):
      data.load(name)


def test_tensorflow_is_kept_off_the_accelerator(no_builders, tfds, monkeypatch):
  tfds.builder_cls("mnist")
  visible = {}
  config = types.SimpleNamespace(
    set_visible_devices=lambda d, k: visible.update({k: d})
  )
  monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(config=config))
  with pytest.raises(InputError, match="offline"):
    data.load("mnist")
  assert visible == {"GPU": [], "TPU": []}
