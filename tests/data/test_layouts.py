"""Well-known data sets as they are downloaded, and the advice of every refusal."""

import os
import pathlib
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from twinfuzz_jax import InputError, data

X = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), np.uint8)
Y = np.arange(12) % 2
A, B = WNIDS = ("n01440764", "n02102040")


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))


def build(layout):
  """Writes files under "d". A path with {} stands for pictures numbered 0 to 3.

  The value is the pictures' class, kept as their grey level; or the file's contents.
  """
  for pattern, value in layout.items():
    for i in range(4) if "{}" in pattern else [0]:
      path = pathlib.Path("d", pattern.format(i))
      path.parent.mkdir(parents=True, exist_ok=True)
      if isinstance(value, int):
        image = Image.new("L", (4, 4), value)
        image.putpixel((3, 3), len(str(path)) + i)  # Tells the splits apart.
        image.save(path, "PNG")
      elif isinstance(value, dict):
        np.savez(path, **value)
      else:
        path.write_bytes(value.encode() if isinstance(value, str) else value)


def lines(*patterns):
  return "".join(f"{pattern.format(i)}\n" for pattern in patterns for i in range(4))


def folders(*outer, names=("a", "b"), inner=""):
  return {f"{o}/{n}/{inner}{{}}.jpg": k for o in outer for k, n in enumerate(names)}


def idx(array):
  header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
  return header + array.astype(np.uint8).tobytes()


def assert_right(dataset, names):
  assert dataset.class_names == tuple(names)
  for split in (dataset.train, dataset.test):
    if names and split.stored.names:
      np.testing.assert_array_equal(
        split.labels, np.rint(split.images[:, 0, 0, 0] * 255)
      )


CONTEST = {
  "train_images/a{}.png": 0,
  "train_images/b{}.png": 1,
  "test_images/c{}.png": 9,
}
GTSRB = "Width,Height,Roi.X1,ClassId,Path\n"
# The layout, its classes, and the folder of its test split if it has one.
DOWNLOADS = {
  "Intel scenes": (
    folders("seg_train/seg_train", "seg_test/seg_test")
    | {"seg_pred/seg_pred/{}.jpg": 9},
    "ab",
    "seg_test/",
  ),
  "training_set": (
    folders("training_set/training_set", "test_set/test_set"),
    "ab",
    "test_set/",
  ),
  "ASL": (folders("asl_train", "asl_valid"), "ab", "asl_valid/"),
  "Dogs vs. Cats": (
    {
      "train/train/cat.{}.jpg": 0,
      "train/train/dog.{}.jpg": 1,
      "test1/test1/{}.jpg": 9,
      "sampleSubmission.csv": "id,label\n" + lines("{},0"),
    },
    ("cat", "dog"),
    None,
  ),
  "cassava": (
    CONTEST | {"train.csv": "image_id,label\n" + lines("a{}.png,0", "b{}.png,1")},
    "01",
    None,
  ),
  "APTOS": (
    CONTEST
    | {
      "train.csv": "id_code,diagnosis\n" + lines("a{},0", "b{},1"),
      "test.csv": "id_code\n" + lines("c{}"),
      "sample_submission.csv": "id_code,diagnosis\n" + lines("c{},0"),
    },
    "01",
    None,
  ),
  "Kaggle's CIFAR-10": (
    {
      "train/1{}.png": 0,
      "train/2{}.png": 1,
      "test/1{}.png": 9,
      "trainLabels.csv": "id,label\n" + lines("1{},a", "2{},b"),
    },
    "ab",
    None,
  ),
  "Tiny ImageNet": (
    folders("t/train", names=WNIDS, inner="images/")
    | {
      f"t/train/{A}/{A}_boxes.txt": lines("{}.jpg\t0\t0\t9\t9"),
      "t/val/images/val_1{}.JPEG": 1,
      "t/val/images/val_2{}.JPEG": 0,
      "t/val/val_annotations.txt": lines(
        f"val_1{{}}.JPEG\t{B}\t0\t1\t9\t9", f"val_2{{}}.JPEG\t{A}\t1\t0\t9\t9"
      ),
      "t/test/images/test_{}.JPEG": 9,
      "t/wnids.txt": f"{B}\n{A}\n",
    },
    WNIDS,
    "t/val/",
  ),
  "Imagenette": (
    folders("train", "val", names=WNIDS)
    | {
      "noisy_imagenette.csv": "path,noisy_labels_0,noisy_labels_50,is_valid\n"
      + lines(f"train/{A}/{{}}.jpg,{A},{B},False", f"val/{B}/{{}}.jpg,{B},{B},True")
    },
    WNIDS,
    "val/",
  ),
  "Food-101": (
    folders("food-101/images")
    | {"food-101/meta/train.txt": lines("a/{}"), "food-101/meta/labels.txt": "A\nB\n"},
    "ab",
    None,
  ),
  "CUB-200": (
    folders("CUB/images", names=("001.A", "002.B"))
    | {
      "CUB/images.txt": lines("{0} 001.A/{0}.jpg"),
      "CUB/image_class_labels.txt": lines("{} 1"),
      "CUB/train_test_split.txt": lines("{} 0"),
    },
    ("001.A", "002.B"),
    None,
  ),
  "Caltech-101": (
    folders("101_ObjectCategories") | {"Annotations/a/annotation_0001.mat": ""},
    "ab",
    None,
  ),
  "EuroSAT": (
    folders("EuroSAT")
    | {"EuroSAT/train.csv": ",Filename,Label,ClassName\n" + lines("0,a/{}.jpg,0,a")},
    "ab",
    None,
  ),
  "GTSRB": (
    folders("Train", names="01")
    | {
      "Meta/{}.png": 9,
      "Test/1{}.png": 1,
      "Test/2{}.png": 0,
      "Meta.csv": "Path,ClassId,ShapeId\n" + lines("Meta/{0}.png,{0},1"),
      "Train.csv": GTSRB + lines("4,4,1,0,Train/0/{}.jpg", "4,4,1,1,Train/1/{}.jpg"),
      "Test.csv": GTSRB + lines("4,4,1,1,Test/1{}.png", "4,4,1,0,Test/2{}.png"),
      "Test/GT-final_test.csv": "Filename;Width;Height\n" + lines("1{}.ppm;4;4"),
    },
    "01",
    "Test/",
  ),
  "GTSRB from its makers": (
    folders("GTSRB/Final_Training/Images", names=("00000", "00001"))
    | {
      "GTSRB/Final_Training/Images/00000/GT-00000.csv": "Filename;ClassId\n"
      + lines("{}.jpg;0"),
      "GTSRB/Final_Training/Images/00001/GT-00001.csv": "Filename;ClassId\n"
      + lines("{}.jpg;1"),
      "GTSRB/Final_Test/Images/{}.jpg": 1,
      "GT-final_test.csv": "Filename;Width;ClassId\n" + lines("{}.jpg;4;1"),
    },
    "01",
    "GTSRB/Final_Test/",
  ),
  "chest_xray": (
    folders("c/train", "c/val", "c/test", "c/c/train", "c/c/test"),
    "ab",
    "c/test/",
  ),
  "flower_photos": (folders("flower_photos") | {"LICENSE.txt": "x"}, "ab", None),
  "classes that mention splits": (
    folders(".", names=("bullet_train", "test_tube")),
    ("bullet_train", "test_tube"),
    None,
  ),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_download_gives_its_classes(name):
  layout, names, test = DOWNLOADS[name]
  build(layout)
  dataset = data.load("d")
  assert_right(dataset, names)
  assert (dataset.whole is None) == bool(test)
  assert all(file.startswith(test or "") for file in dataset.test.stored.names)


def load(name="d", test=None, **settings):
  return lambda: data.load(name, test, **settings)


def after(*steps, then=None):
  """Removes a path, moves (old, new) or builds a layout; then loads again."""

  def follow():
    for step in steps:
      if isinstance(step, dict):
        build(step)
      elif isinstance(step, tuple):
        os.renames(f"d/{step[0]}", f"d/{step[1]}")
      else:
        (shutil.rmtree if os.path.isdir(f"d/{step}") else os.remove)(f"d/{step}")
    return (then or load())()

  return follow


AB = folders(".")
FLAT = {"a{}.png": 0, "b{}.png": 1}
TABLE = lines("a{}.png,a", "b{}.png,b")
SWAPPED = "file,label\n" + lines("a/{}.jpg,b", "b/{}.jpg,a")
GOOD = {"x": X, "y": Y}
EMNIST = {
  f"emnist-{name}-train-{kind}-ubyte": idx(array)
  for name in ("digits", "letters")
  for kind, array in (("images-idx3", X[..., 0]), ("labels-idx1", Y))
}
BATCH = b"".join(bytes([k]) + bytes(3072) for k in Y)
# The layout, the call, its refusal, a way to follow the advice, the classes then.
REFUSALS = {
  "PACS": (
    folders("art", "photo"),
    load(),
    "`test_domain=`",
    load(test_domain="art"),
    "ab",
  ),
  "PlantVillage": (
    folders("raw/color", "raw/segmented"),
    load(),
    "name one domain's folder",
    load("d/raw/color"),
    "ab",
  ),
  "Office-31": (
    folders("amazon/images", "dslr/images"),
    load(),
    "amazon, dslr.*`test_domain=`",
    load(test_domain="dslr"),
    "ab",
  ),
  "no domains": (AB, load(test_domain="a"), "Leave `test_domain=` out", load(), "ab"),
  "a copy inside": (
    AB | folders("flowers"),
    load(),
    "Name that folder",
    load("d/flowers"),
    "ab",
  ),
  "hidden test labels": (
    folders("seg_train/seg_train") | {"seg_test/seg_test/{}.jpg": 9},
    load(),
    "name d.seg_train.seg_train alone",
    load("d/seg_train/seg_train"),
    "ab",
  ),
  "a lone split": (
    folders("train_set") | {"extra/{}.jpg": 9},
    load(),
    "name that folder itself",
    load("d/train_set"),
    "ab",
  ),
  "a class only in the test split": (
    folders("train") | folders("test", names="abc"),
    load(),
    "`class_names=`",
    load(class_names=[*"abc"]),
    "abc",
  ),
  "one class": (
    {"a/{}.jpg": 0},
    load(),
    "list all classes",
    load(class_names=[*"ab"]),
    "ab",
  ),
  "one class in a table": (
    {"a{}.png": 0, "labels.csv": lines("a{},a")},
    load(),
    "table .* list all classes",
    load(class_names=[*"ab"]),
    "ab",
  ),
  "loose pictures": (
    AB | {"x{}.jpg": 0},
    load(),
    "Move every picture",
    after(*((f"x{i}.jpg", f"a/x{i}.jpg") for i in range(4))),
    "ab",
  ),
  "HEIC": (AB | {"a/x.heic": ""}, load(), "move them away", after("a/x.heic"), "ab"),
  "no picture": (
    AB | {"a/x.jpg": "<html>"},
    load(),
    "remove it",
    after("a/x.jpg"),
    "ab",
  ),
  "a picture": (AB, load("d/a/0.jpg"), "Name the folder", load("d/a"), ()),
  "a table as the data set": (
    FLAT | {"t.csv": TABLE},
    load("d/t.csv"),
    "`labels='d.t.csv'`",
    load(labels="d/t.csv"),
    "ab",
  ),
  "two tables": (
    FLAT | {"t.csv": TABLE, "old.csv": lines("a{}.png,b")},
    load(),
    "Choose one table with `labels=`",
    load(labels="d/t.csv"),
    "ab",
  ),
  "a faulty table": (
    FLAT | {"t.csv": TABLE, "old.csv": b"\xff"},
    load(),
    "name another with `labels=`",
    load(labels="d/t.csv"),
    "ab",
  ),
  "table against folders": (
    AB | {"t.csv": SWAPPED},
    load(),
    "`labels='none'`",
    load(labels="none"),
    "ab",
  ),
  "folders against table": (
    folders(".", names="ba")
    | {
      "t.csv": SWAPPED.replace(",b", ",y").replace(",a", ",x") + "a/z.jpg,x",
      "a/z.jpg": 0,
    },
    load(),
    "`labels='d.t.csv'`",
    load(labels="d/t.csv"),
    "xy",
  ),
  "HAM10000": (
    {
      "HAM10000_images_part_1/ISIC_1{}.jpg": 0,
      "HAM10000_images_part_1/ISIC_2{}.jpg": 1,
      "HAM10000_images_part_2/ISIC_3{}.jpg": 0,
      "HAM10000_metadata.csv": "lesion_id,image_id,dx,dx_type,age\n"
      + lines("x,ISIC_1{},a,h,5", "x,ISIC_2{},b,h,5", "x,ISIC_3{},a,h,5"),
    },
    load(),
    "`labels='d.HAM10000_metadata.csv'`",
    load(labels="d/HAM10000_metadata.csv"),
    "ab",
  ),
  "namesakes": (
    {f"{s}/{n}": k for s in ("train", "test") for n, k in FLAT.items()}
    | {"t.csv": TABLE},
    load(),
    "name the folder that the table is about",
    load("d/train", labels="d/t.csv"),
    "ab",
  ),
  "unusual columns": (
    FLAT | {"t.csv": "f,g,h\n" + lines("a{},a,x", "b{},b,y")},
    load(),
    'header "label"',
    after({"t.csv": "f,label,h\n" + lines("a{},a,x", "b{},b,y")}),
    "ab",
  ),
  "a missing table": (
    FLAT | {"t.csv": TABLE},
    load(labels="x.csv"),
    "does not exist",
    load(labels="d/t.csv"),
    "ab",
  ),
  "a table for arrays": (
    {"s.npz": GOOD},
    load(labels="t.csv"),
    "Leave it out",
    load(),
    "01",
  ),
  "some wnids": (
    folders(".", names=WNIDS),
    load(model_classes=range(1000)),
    "list all wnids",
    load(model_classes=range(1000), class_names=[A, B, "n09999999"]),
    (A, B, "n09999999"),
  ),
  "EMNIST": (
    EMNIST,
    load(),
    "folder of its own, and name",
    after(*((f, f"{f.split('-')[1]}/{f}") for f in EMNIST), then=load("d/digits")),
    "01",
  ),
  "an IDX file": (
    {n: v for n, v in EMNIST.items() if "digits" in n},
    load("d/emnist-digits-train-images-idx3-ubyte"),
    "Name the folder",
    load(),
    "01",
  ),
  "pickled CIFAR": (
    {"py/data_batch_1": ""},
    load(),
    "Download the binary version",
    after({"bin/data_batch_1.bin": BATCH}, then=load("d/bin")),
    "01",
  ),
  "two archives": (
    {"a.npz": GOOD, "b.npz": {"x_val": X[:4], "y_val": Y[:4]}},
    load(),
    r"or an \.npz file",
    load("d/a.npz", "d/b.npz"),
    "01",
  ),
  "an .npy file": (
    {"x.npy": "", "y.npy": ""},
    load("d/x.npy"),
    r"np\.savez\(PATH, x=images, y=labels\)",
    after({"s.npz": GOOD}, then=load("d/s.npz")),
    "01",
  ),
  "a folder of .npy files": (
    {"x.npy": "", "y.npy": ""},
    load(),
    r"np\.savez",
    after({"s.npz": GOOD}),
    "01",
  ),
  "labels beside arrays": (
    {"s.npz": {"x": X}, "y.npy": ""},
    load("d/s.npz"),
    r"y\.npy may hold labels .* as y",
    after({"s.npz": GOOD}),
    "01",
  ),
  "one set twice": (AB, load("d", "d"), "Leave `test=` out", load(), "ab"),
  "unknown keys": (
    {"s.npz": {"a": X, "b": Y}},
    load(),
    "Keras's keys",
    after({"s.npz": {"x_train": X, "y_train": Y}}),
    "01",
  ),
  "hidden test labels in arrays": (
    {"s.npz": GOOD | {"x_test": X[:4]}},
    load(),
    "leave out the split",
    after({"s.npz": GOOD}),
    "01",
  ),
  "channels first": (
    {"s.npz": {"x": X.transpose(0, 3, 1, 2), "y": Y}},
    load(),
    "`layout='nchw'`",
    load(layout="nchw"),
    "01",
  ),
  "two shapes": (
    {"s.npz": GOOD | {"x_test": X[:4, :3, :, 0], "y_test": Y[:4]}},
    load(),
    r"`image_size=\(6, 6, 3\)`",
    load(image_size=(6, 6, 3)),
    "01",
  ),
  "too few names": (
    {"s.npz": GOOD | {"class_names": ["a"]}},
    load(),
    "list every class",
    load(class_names=[*"ab"]),
    "ab",
  ),
  "a test label unseen in training": (
    {"s.npz": GOOD | {"x_test": X[:2], "y_test": [0, 2]}},
    load(),
    "row 1 .* list every class",
    load(class_names=[*"abc"]),
    "abc",
  ),
  "text labels": (
    {"s.npz": {"x": X, "y": Y.astype(str)}},
    load(),
    "names in `class_names`",
    after({"s.npz": GOOD | {"class_names": [*"ab"]}}),
    "ab",
  ),
  "a far label": (
    {"s.npz": {"x": X, "y": [*Y[1:], 2000]}},
    load(),
    "list them all in `class_names=`",
    load(class_names=range(2001)),
    [str(i) for i in range(2001)],
  ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_the_advice_of_a_refusal_works(name):
  layout, refused, advice, follow, names = REFUSALS[name]
  build(layout)
  with pytest.raises(InputError, match=advice):
    refused()
  assert_right(follow(), names)
