"""Parquet: tables of file names, and pictures embedded as Hugging Face embeds them."""

import io
import json
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from twinfuzz_jax import InputError, data
from twinfuzz_jax.data._label_tables import _rows

NAMES = ("zebra", "ant", "sea lion")
TEN = range(10)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))


def png(level):
  Image.new("L", (4, 4), level).save(stream := io.BytesIO(), "PNG")
  return stream.getvalue()


def write(path, levels=TEN, names=NAMES, **columns):
  """Pictures of these grey levels, whose class is the level modulo 3."""
  columns = {
    "image": [{"bytes": png(level), "path": None} for level in levels],
    "label": [level % 3 for level in levels],
  } | columns
  table = pa.table({name: values for name, values in columns.items() if values})
  if names:
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    notes = json.dumps({"info": {"features": features}})
    table = table.replace_schema_metadata({"huggingface": notes})
  pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
  pq.write_table(table, path, row_group_size=4)


def levels(dataset, part="whole"):
  """The pictures' grey levels, once each has been found in its right class."""
  split = getattr(dataset, part)
  found = np.rint(split.images[:, 0, 0, 0] * 255).astype(int).tolist()
  assert [dataset.class_names[k] for k in split.labels] == [NAMES[i % 3] for i in found]
  return found


@pytest.mark.parametrize(
  "pattern",
  [
    "data/{split}-0000{i}-of-00002.parquet",
    "data/{split}-0000{i}-of-00002-{i}f3c.parquet",
    "default/{split}/000{i}.parquet",
    "{split}/part-0000{i}-{i}a.snappy.parquet",
    "{split}_{i}.parquet",
  ],
)
@pytest.mark.parametrize("on_demand", [False, True])
def test_splits_shards_and_class_names(pattern, on_demand):
  for split, start in (("train", 0), ("test", 20), ("validation", 40)):
    for i in (0, 1):
      first = start + 10 * i
      write("set/" + pattern.format(split=split, i=i), range(first, first + 10))
  dataset = data.load("set", on_demand=on_demand)
  assert levels(dataset, "train") == [*range(20)]
  assert levels(dataset, "test") == [*range(20, 40)]
  assert dataset.class_names == NAMES and not dataset.guessed_order


def test_files_can_be_named_and_labels_follow_the_model():
  write("train.parquet")
  write("more.parquet", range(10, 15))
  assert data.holds_pictures("train.parquet")
  assert levels(data.load("train.parquet")) == [*TEN]
  dataset = data.load("train.parquet", "more.parquet", model_classes=sorted(NAMES))
  assert levels(dataset, "test") == [*range(10, 15)] and dataset.class_names[0] == "ant"
  assert data.load("train.parquet", labels="none").whole.labels is None


def test_hidden_test_labels_give_way_to_the_validation_split(caplog):
  write("set/train.parquet")
  write("set/test.parquet", label=[-1] * 10)
  write("set/validation.parquet", range(20, 25))
  assert levels(data.load("set"), "test") == [*range(20, 25)]
  assert "Not using test.parquet" in caplog.text
  assert data.load("set/test.parquet").whole.labels is None


WORDS = [NAMES[i % 3] for i in TEN]


@pytest.mark.parametrize(
  "columns",
  [
    {"label": WORDS},
    {"label": pa.array(WORDS).dictionary_encode()},
    {"label": None, "labels": WORDS, "image_file_path": ["x"] * 10},
    {"label": None, "fine_label": WORDS, "coarse_label": ["animal"] * 10},
    {"label": WORDS, "image": None, "img": [png(i) for i in TEN]},
    {"label": WORDS, "mask": [png(0)] * 10},
  ],
  ids=["names", "categories", "labels", "CIFAR-100", "bare bytes", "masks"],
)
def test_other_columns(columns):
  write("set.parquet", names=None, **columns)
  assert levels(data.load("set.parquet")) == [*TEN]


def test_a_changed_file_changes_the_labels():
  write("set.parquet", label=[0] * 10)
  assert data.load("set.parquet").whole.labels.tolist() == [0] * 10
  write("set.parquet")
  assert levels(data.load("set.parquet")) == [*TEN]


@pytest.mark.parametrize(
  ("columns", "message"),
  [
    ({"label": [[0, 1]] * 10}, "Row 1 of set.parquet .* not one class"),
    ({"label": [0, None] * 5}, "Row 2 of set.parquet has no class"),
    ({"label": [0, 3] * 5}, "label 3, out of range .* row 2 of set.parquet"),
    ({"label": None, "kind": WORDS}, "columns image, kind.*`labels='none'`"),
    ({"image": [png(0), None] * 5}, "Row 2 of set.parquet holds no picture"),
    ({"image": [b"text"] * 10}, "row 1 of set.parquet.*not a picture"),
    ({"image": ["a.png"] * 10}, "is a table. Name the folder of pictures"),
  ],
  ids=range(7),
)
def test_a_faulty_file_is_refused(columns, message):
  write("set.parquet", **columns)
  with pytest.raises(InputError, match=message):
    data.load("set.parquet")


def test_a_cut_file_and_too_many_rows_are_refused(monkeypatch):
  write("set.parquet")
  pathlib.Path("cut.parquet").write_bytes(pathlib.Path("set.parquet").read_bytes()[:-9])
  with pytest.raises(InputError, match=r"cut\.parquet.*download it again"):
    data.load("cut.parquet")
  monkeypatch.setattr(_rows, "_MAX_ROWS", 9)
  with pytest.raises(InputError, match="over 9 rows"):
    data.load("set.parquet")


@pytest.mark.parametrize(
  ("other", "names"), [("b/train.parquet", NAMES), ("b/test.parquet", NAMES[::-1])]
)
def test_several_sets_are_not_mixed(other, names):
  write("set/a/train.parquet")
  write(f"set/{other}", names=names)
  with pytest.raises(InputError, match=r"several sets.*Name the folder"):
    data.load("set")
  assert levels(data.load("set/a")) == [*TEN]


def test_a_banner_is_not_the_data_set():
  write("set/data/train.parquet")
  pathlib.Path("set/banner.png").write_bytes(png(0))
  with pytest.raises(InputError, match=r"train\.parquet holds pictures of its own"):
    data.load("set")
  assert levels(data.load("set/data")) == [*TEN]


@pytest.mark.parametrize("labels", [None, "set/metadata.parquet"])
def test_a_table_of_file_names(labels):
  write("set/metadata.parquet", image=None, file_name=[f"{i}.png" for i in TEN])
  for i in TEN:
    pathlib.Path(f"set/{i}.png").write_bytes(png(i))
  dataset = data.load("set", labels=labels)
  assert levels(dataset) == [*TEN] and dataset.class_names == NAMES
