"""Pictures pass for unlabelled only if no file near them may hold their labels."""

import json
import pathlib
import re
import types

import numpy as np
import pytest
from PIL import Image

from twinfuzz_jax import InputError, data, store
from twinfuzz_jax.data._label_tables import _discover

FILES = [f"my p{i}.png" for i in range(12)]
TABLE = "filename,label\n" + "".join(f"{f},c{i % 2}\n" for i, f in enumerate(FILES))


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))
  pathlib.Path("set").mkdir()
  for i, file in enumerate(FILES):
    Image.new("L", (28, 28), 20 * i).save(f"set/{file}")


def write(name, content):
  path = pathlib.Path("set", name)
  path.parent.mkdir(exist_ok=True)
  path.write_bytes(content.encode() if isinstance(content, str) else content)


MAY_HOLD_LABELS = {
  "export.json": json.dumps([{"image": "/upload/0a1b2c3d-my p0.png", "choice": "a"}]),
  "escaped.json": json.dumps({"猫.png": 1}),
  "ids.json": json.dumps({"my p3": "cat"}),
  "list.json": json.dumps([0, 1] * 6, indent=1),
  "cvat.xml": '<image name="my p0.png"><tag label="cat"/></image>',
  "sheet.xlsx": b"PK",
  "sheet.ods": b"PK\0",
  "array.npy": b"\x93NUMPY\1\0",
  "broken.parquet": b"PAR1",
  "in order.txt": "cat\ndog\n" * 6,
  "in order.csv": "row,label\n" + "".join(f"{i},cat\n" for i in range(12)),
  "data.lst": "0\t1\tmy p0.png\n",
  "wide.txt": TABLE.encode("utf-16"),
  "wide.csv": TABLE.encode("utf-16"),
  "long.json": " " * 2**20 + TABLE,
  "labels.pt": b"PK\0",
  "predicted_labels.csv": TABLE,
  "my p0.txt": "1",
  "my p0.png.json": "{}",
  "voc/my p1.xml": "<name>cat</name>",
  "../train.csv": TABLE,
  "../set.json": json.dumps({FILES[0]: 1}),
  "../metadata.jsonl": json.dumps({"file_name": FILES[0], "label": 1}),
  "../ground_truth.mat": b"\0",
}


@pytest.mark.parametrize("name", MAY_HOLD_LABELS)
def test_a_file_that_may_hold_labels_is_named(name):
  write(name, MAY_HOLD_LABELS[name])
  message = re.escape(pathlib.Path(name).name) + ".*`labels='none'`"
  with pytest.raises(InputError, match=message):
    data.load("set")
  assert data.load("set", labels="none").whole.labels is None
  write("../mine.csv", TABLE)
  assert data.load("set", labels="mine.csv").whole.labels.tolist() == [0, 1] * 6


def test_a_folder_that_mentions_labels_in_passing_stops_nothing():
  write("../notes on the labels of jars/1.txt", "jam")
  assert data.load("set").whole.labels is None


def test_a_folder_of_annotations_next_to_the_pictures_is_named():
  write("../Annotations/my p0.xml", "<name>cat</name>")
  with pytest.raises(InputError, match="Annotations may hold labels"):
    data.load("set")


@pytest.mark.parametrize("name", ["export.json", "cvat.xml", "sheet.xlsx"])
def test_the_remedy_for_another_format_works(name, caplog):
  write(name, MAY_HOLD_LABELS[name])
  for labels in (None, f"set/{name}"):
    with pytest.raises(InputError, match='as CSV, with the header "filename,label"'):
      data.load("set", labels=labels)
  write("mine.csv", TABLE)
  assert data.load("set").whole.labels.tolist() == [0, 1] * 6
  assert f"Not using {name}" in caplog.text


def test_a_very_large_table_is_read_only_if_it_is_named(monkeypatch):
  monkeypatch.setattr(_discover, "_MAX_BYTES", 100)
  write("sheet.csv", TABLE)
  with pytest.raises(InputError, match=r"sheet\.csv is very large"):
    data.load("set")
  assert data.load("set", labels="set/sheet.csv").class_names == ("c0", "c1")


def test_files_that_plainly_hold_no_labels_stop_nobody():
  for name, content in {
    "README.txt": f"See {FILES[0]}.",
    "LICENSE": "line\n" * 12,
    "notes.txt": "Taken in May, on the roof.",
    "classes.txt": "cat\ndog\n",
    "config.json": '{"seed": 1}',
    "history.csv": "epoch,loss\n1,0.5\n",
    "sizes.csv": "file,width\n" + "".join(f"{file},28\n" for file in FILES),
    "test.csv": "\n".join(["id", *FILES]),
    "sample_submission.csv": TABLE,
    "make_labels.py": "",
    "SHA256SUMS": f"0a1b {FILES[0]}",
    "Thumbs.db": b"\0",
    "model.onnx": b"\0",
    "my p0.MOV": b"\0",
    "../labels.txt": "cat\ndog\n",
    "../train.csv": "file,label\nother.png,cat\n",
    "../unrelated.xlsx": b"\0",
  }.items():
    write(name, content)
  assert data.load("set").whole.labels is None


def test_our_own_outputs_stop_nobody():
  ranking = types.SimpleNamespace(order=np.arange(12)[::-1], scores=np.ones(12))
  texts = {"prediction": ["a"] * 12, "source": FILES}
  store.write_ranking(pathlib.Path("set/ranking.csv"), ranking, texts)
  with store.faults_writer(pathlib.Path("set/faults.csv"), "ab", FILES):
    pass
  with open("set/faults.csv", "a") as faults:
    faults.write(f"0,{FILES[0]},a,b\n")
  write("cases.npz", b"PK\0")
  write("work/cases.npz", b"PK\0")
  store.Workdir(pathlib.Path("set/work"), flags={"dataset": FILES[0]}).save()
  write("copy.json", pathlib.Path("set/work/stages.json").read_bytes())
  write("work/faults/0.png", pathlib.Path("set", FILES[0]).read_bytes())
  whole = data.load("set").whole
  assert whole.labels is None and whole.stored.names == FILES
  # Once someone has labelled the ranking's rows, it is a table like any other.
  header, *rows = pathlib.Path("set/ranking.csv").read_text().splitlines()
  marked = (f"{row},c{FILES.index(row.split(',')[-1]) % 2}" for row in rows)
  write("ranking.csv", "\n".join([f"{header},label", *marked]))
  assert data.load("set").whole.labels.tolist() == [0, 1] * 6
