"""The layouts of picture folders, and the order of their classes."""

import os

import numpy as np
import pytest
from PIL import Image

from twinfuzz_jax import InputError, data
from twinfuzz_jax.data import _load

WNIDS = [f"n{1000 + 7 * i:08d}" for i in range(1000)]
NUMBERS = [str(i) for i in range(1000)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tree(tmp_path):
  """Makes folders of pictures, whose grey level is the folder's place in the call."""

  def make(*folders, count=3, name="set", size=4):
    for level, folder in enumerate(folders):
      (tmp_path / name / folder).mkdir(parents=True, exist_ok=True)
      for i in range(count):
        Image.new("L", (size, size), level).save(tmp_path / name / folder / f"{i}.png")
    return tmp_path / name

  return make


def labels(split):
  """The label that each of `tree`'s folders got, judged by the pixels."""
  levels = np.rint(split.images[:, 0, 0, 0] * 255).astype(int)
  pairs = sorted(set(zip(levels.tolist(), split.labels.tolist(), strict=True)))
  assert len(dict(pairs)) == len(pairs)
  return dict(pairs)


def test_class_folders_in_natural_order(tree):
  dataset = data.load(tree("Zebra", "apple", "10", "2", count=5))
  assert dataset.class_names == ("2", "10", "apple", "Zebra")
  assert labels(dataset.whole) == {0: 3, 1: 2, 2: 1, 3: 0}
  assert len(dataset.train) + len(dataset.test) == len(dataset.whole) == 20
  assert dataset.whole.stored.names[4:6] == ["2/4.png", "10/0.png"]


def test_clutter_changes_nothing(tree):
  expected = data.load(tree("a", "b", name="clean")).whole.fingerprint()
  root = tree("a", "b", ".ipynb_checkpoints", "a/.ipynb_checkpoints", "__MACOSX/a")
  for name in (".DS_Store", "a/._0.png", "b/Thumbs.db", "README.md", "extra.npz"):
    (root / name).write_bytes(b"clutter")
  (root / "annotations").mkdir()
  (root / "a/loop").symlink_to(root)
  Image.new("RGB", (9, 9)).save(root / "cover.jpg")
  assert data.load(root).whole.fingerprint() == expected


@pytest.mark.parametrize(
  "folders",
  [
    ("x/y/a", "x/y/b"),
    ("train/a", "train/b"),
    ("a/images", "b/images"),
    ("a/1", "b/2"),
  ],
  ids="-".join,
)
def test_outer_and_inner_folders_are_not_classes(tree, folders):
  dataset = data.load(tree(*folders))
  assert dataset.class_names == ("a", "b") and labels(dataset.whole) == {0: 0, 1: 1}


@pytest.mark.parametrize(
  "splits", [("train", "test"), ("Training", "Testing"), ("train", "val")], ids="-".join
)
def test_split_folders_share_one_order(tree, splits):
  train, test = splits
  dataset = data.load(tree(f"{train}/cat", f"{train}/dog", f"{test}/Dog"))
  assert dataset.class_names == ("cat", "dog") and dataset.whole is None
  assert labels(dataset.train) == {0: 0, 1: 1} and labels(dataset.test) == {2: 1}
  assert dataset.test.stored.names[0] == f"{test}/Dog/0.png"


@pytest.mark.parametrize(("test", "expected"), [("test/b", {3: 1}), ("test", {2: 0})])
def test_val_stands_in_for_an_unlabelled_test(tree, test, expected):
  assert labels(data.load(tree("train/a", "train/b", "val/a", test)).test) == expected


def test_a_class_may_be_called_train(tree):
  assert data.load(tree("bus", "train")).class_names == ("bus", "train")


def test_a_flat_folder_has_no_labels(tree):
  dataset = data.load(tree("", count=11), model_classes=["a", "b"])
  assert dataset.whole.labels is None and dataset.class_names == ()
  assert dataset.whole.stored.names == [f"{i}.png" for i in range(11)]


def test_one_domain_is_held_out(tree):
  root = tree(
    "art/cat", "art/dog", "photo/Dog", "photo/ant", "sketch/cat", "sketch/dog"
  )
  dataset = data.load(root, test_domain="Art")
  assert dataset.class_names == ("ant", "cat", "Dog")
  assert labels(dataset.train) == {2: 2, 3: 0, 4: 1, 5: 2}
  assert labels(dataset.test) == {0: 1, 1: 2}
  with pytest.raises(InputError, match=r"art, photo, sketch.*`test_domain=`"):
    data.load(root)
  with pytest.raises(InputError, match="Did you mean sketch"):
    data.load(root, test_domain="skech")
  with pytest.raises(InputError, match="Leave `test_domain=` out"):
    data.load(root / "art", test_domain="cat")


@pytest.mark.parametrize(
  ("folders", "message"),
  [
    ((".hidden",), "holds no data set"),
    (("images",), "only one class folder, images"),
    (("", "a", "b"), "both pictures .* and folders"),
    (("train/a", "train/b", "test"), "test has no class folders"),
    (("train/a", "train/b", "test/c"), "folders c match none"),
    (("train/a", "train/b", "unlabelled"), "may be a split"),
  ],
)
def test_ambiguous_layouts(tree, folders, message):
  with pytest.raises(InputError, match=message):
    data.load(tree(*folders))


def test_pictures_that_cannot_be_read_are_not_dropped(tree):
  root = tree("a", "b")
  (root / "a/phone.HEIC").touch()
  with pytest.raises(InputError, match=r"phone\.HEIC.*Convert"):
    data.load(root)
  with pytest.raises(InputError, match="Name the folder"):
    data.load(root / "a/0.png")


def test_an_explicit_order_wins(tree):
  root = tree("cat", "dog")
  dataset = data.load(
    root, class_names=["Dog", "ant", "cat"], model_classes=["cat", "dog"]
  )
  assert dataset.class_names == ("Dog", "ant", "cat")
  assert labels(dataset.whole) == {0: 2, 1: 0}
  for names in (["cat", "dgo"], ["cat", "dog", "dog"]):
    with pytest.raises(InputError, match=r"folders dog match.*`class_names=`"):
      data.load(root, class_names=names)


@pytest.mark.parametrize(
  ("folders", "model", "expected"),
  [
    (("cat", "SEA_LION"), ("sea lion", "ant", "Cat"), {0: 2, 1: 0}),
    (("tench",), ("ant", "tench, Tinca tinca"), {0: 1}),
    (("03", "10"), NUMBERS[:11], {0: 3, 1: 10}),
    (("cafe\u0301", "bar"), ("caf\u00e9", "bar"), {0: 0, 1: 1}),
  ],
)
def test_labels_follow_the_model(tree, folders, model, expected):
  dataset = data.load(tree(*folders), model_classes=model)
  assert dataset.class_names == tuple(model) and labels(dataset.whole) == expected


def test_folders_that_differ_only_in_case(tree):
  root = tree("a", "A")
  if len(list(root.iterdir())) == 1:
    pytest.skip("This file system ignores letter case.")
  assert labels(data.load(root).whole) == {0: 1, 1: 0}
  assert labels(data.load(root, model_classes=["a", "A"]).whole) == {0: 0, 1: 1}


def test_a_near_match_with_the_model_warns(tree, caplog):
  dataset = data.load(tree("cat", "dogs"), model_classes=["dog", "cat"])
  assert dataset.class_names == ("cat", "dogs")
  assert "single out dogs" in caplog.text


def test_a_second_folder_joins_the_first(tree, tmp_path):
  other = tree("7", "2", name="other", size=8)
  dataset = data.load(tree("2", "5", "7"), other, image_size=(4, 4))
  assert labels(dataset.test) == {0: 2, 1: 0}
  images = np.zeros((8, 4, 4, 3))
  np.savez(tmp_path / "set.npz", x=images, y=np.arange(8))
  dataset = data.load(tmp_path / "set.npz", other)
  assert labels(dataset.test) == {0: 7, 1: 2} and dataset.test.image_shape == (4, 4, 3)
  np.savez(tmp_path / "set.npz", x=images, y=np.arange(8) % 2, class_names=["7", "2"])
  assert labels(data.load(tmp_path / "set.npz", other).test) == {0: 0, 1: 1}


def test_names_for_arrays(tmp_path):
  path = tmp_path / "set.npz"
  images = np.arange(6, dtype=np.uint8).reshape(6, 1, 1) % 2 * 2
  np.savez(path, x=images, y=np.arange(6) % 2, class_names=["cat", "dog"])
  for settings, names, expected in [
    ({"class_names": ["dog", "cat"]}, ("dog", "cat"), {0: 1, 2: 0}),
    ({"class_names": ["chat", "chien"]}, ("chat", "chien"), {0: 0, 2: 1}),
    ({"model_classes": ["Dog", "ant", "Cat"]}, ("Dog", "ant", "Cat"), {0: 2, 2: 0}),
    ({"model_classes": ["0", "1"]}, ("cat", "dog"), {0: 0, 2: 1}),
  ]:
    dataset = data.load(path, **settings)
    assert dataset.class_names == names and labels(dataset.whole) == expected
  with pytest.raises(InputError, match=r"label 1, out of range.*`class_names=`"):
    data.load(path, class_names=["cat"])
  assert not data.holds_pictures(path) and not data.holds_pictures("sample")


SOME = [WNIDS[i] for i in (999, 3, 500, 20, 7)]
THEIR_LABELS = {0: 999, 1: 3, 2: 500, 3: 20, 4: 7}


@pytest.mark.parametrize(
  "model", [None, NUMBERS, WNIDS], ids=["none", "numbers", "wnids"]
)
@pytest.mark.parametrize("listing", ["set/classes.txt", "LOC_synset_mapping.txt"])
def test_some_wnids_take_their_labels_from_a_list(tree, tmp_path, model, listing):
  root = tree(*SOME, count=1)
  lines = [f"{wnid} big_thing {i}, synonym" for i, wnid in enumerate(WNIDS)]
  (tmp_path / listing).write_text("\r\n".join(lines[::-1]), encoding="utf-8-sig")
  dataset = data.load(root, model_classes=model)
  assert labels(dataset.whole) == THEIR_LABELS
  assert len(dataset.train) + len(dataset.test) == 5
  assert len(dataset.class_names) == 1000 and dataset.class_names[3] == "big thing 3"
  assert data.holds_pictures(root)


def test_some_wnids_without_a_list(tree):
  root = tree(*SOME, count=1)
  model = [f"{wnid} thing" for wnid in WNIDS]
  assert labels(data.load(root, model_classes=model).whole) == THEIR_LABELS
  with pytest.raises(InputError, match=r"5 wnids.*LOC_synset_mapping"):
    data.load(root, model_classes=NUMBERS)
  own = data.load(root, model_classes=NUMBERS[:5])
  assert own.class_names == tuple(sorted(SOME))


def test_wnids_reach_a_small_model_through_their_names(tree):
  root = tree(*SOME[:2])
  (root / "classes.txt").write_text("\n".join(f"{w} c{i}" for i, w in enumerate(WNIDS)))
  dataset = data.load(root, model_classes=["c999", "c5", "c3"])
  assert labels(dataset.whole) == {0: 0, 1: 2}


def test_all_wnids_need_no_list(tree):
  root = tree(WNIDS[0], count=1)
  for wnid in WNIDS[1:]:
    (root / wnid).symlink_to(root / WNIDS[0])
  model = ["crane", "crane", *(f"thing {i}" for i in range(998))]
  dataset = data.load(root, model_classes=model)
  assert dataset.class_names == tuple(model)
  folders = [name.partition("/")[0] for name in dataset.whole.stored.names]
  assert folders == [WNIDS[label] for label in dataset.whole.labels] == WNIDS


def test_lines_of_a_wnid_list_that_are_not_understood_are_named(tree, caplog):
  root = tree(*WNIDS[:2])
  (root / "classes.txt").write_text(f"{WNIDS[0]} a\n\n7 n123 b\n{WNIDS[1]} c\n")
  assert data.load(root).class_names == ("a", "c")
  assert "'7 n123 b' (line 3)" in caplog.text


def test_a_list_of_other_names_is_not_ignored_in_silence(tree, caplog):
  root = tree("a", "b")
  (root / "classes.txt").write_text("a\nb\n")
  assert data.load(root).class_names == ("a", "b") and not caplog.text
  (root / "classes.txt").write_text("b\na\n")
  assert data.load(root).class_names == ("a", "b") and "classes.txt" in caplog.text


def test_an_order_that_is_only_natural_is_a_guess(tree):
  root = tree(*NUMBERS[:12], count=1)
  for model in (None, NUMBERS[:12]):
    assert data.load(root, model_classes=model).guessed_order
  names = sorted(NUMBERS[:12])
  for settings in ({"class_names": names}, {"model_classes": names}):
    dataset = data.load(root, **settings)
    assert not dataset.guessed_order and dataset.class_names == tuple(names)
    assert labels(dataset.whole) == {i: names.index(str(i)) for i in range(12)}
  assert not data.load(tree(*WNIDS[:2], name="wnids")).guessed_order


@pytest.mark.parametrize(
  "folders", [("bus", "car", "train_images"), ("my_train", "our_test")]
)
def test_classes_named_like_splits_get_a_warning(tree, folders, caplog):
  assert data.load(tree(*folders)).class_names == folders
  assert "named like splits" in caplog.text


def test_the_first_release_took_split_folders_for_classes(tree):
  root = tree(*(f"seg_{s}/seg_{s}/{c}" for s in ("train", "test") for c in "ab"))
  assert _load.load_as_first_release(root, None).class_names == (
    "seg_test",
    "seg_train",
  )
  assert data.load(root).class_names == ("a", "b")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Needs named pipes.")
def test_pipes_and_devices_are_never_opened(tree, tmp_path, caplog):
  root = tree("a", "b")
  expected = data.load(root).whole.fingerprint()
  for name in ("a/pipe.png", "labels.csv", "train.bin", "classes.txt", "../pipe.npz"):
    os.mkfifo(root / name)
  (root / "a/device.png").symlink_to(os.devnull)
  (root / "a/self.png").symlink_to("self.png")
  assert data.load(root).whole.fingerprint() == expected
  assert "device.png, pipe.png, self.png" in caplog.text
  with pytest.raises(InputError, match="pipe or a device"):
    data.load(tmp_path / "pipe.npz")
  with pytest.raises(InputError, match="not a plain file"):
    data.load(root, labels=root / "labels.csv")
  with pytest.raises(InputError, match="does not exist"):
    data.load(root / "a/self.png")


def test_folders_that_link_to_each_other(tree, caplog):
  root = tree(*NUMBERS[:14], count=1)
  expected = data.load(root).whole.fingerprint()
  for here in NUMBERS[:14]:
    (root / here / "up").symlink_to(root.parent)
    for there in NUMBERS[:14]:
      (root / here / f"to {there}").symlink_to(root / there)
  assert data.load(root).whole.fingerprint() == expected and "loop" in caplog.text


def test_links_that_double_at_every_level_are_refused(tree):
  chain = tree(*NUMBERS[:30], count=1)
  for i in range(29):
    for name in "ab":
      (chain / str(i) / name).symlink_to(chain / str(i + 1))
  with pytest.raises(InputError, match="Remove those links"):
    data.load(chain)
  for link in list(chain.glob("*/[ab]")):
    link.unlink()
  assert len(data.load(chain).class_names) == 30
