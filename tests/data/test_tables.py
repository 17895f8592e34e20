"""Label tables beside pictures, as contests, tools and spreadsheets write them."""

import cProfile
import pathlib
import pstats
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from twinfuzz_jax import InputError, data
from twinfuzz_jax.data import _load
from twinfuzz_jax.data._formats import _detect

NAMES = ("cat", "dog", "sea lion")
RIGHT = {i: NAMES[i % 3] for i in range(9)}


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))


def pictures(pattern="set/{:03d}.png", numbers=range(9)):
  """Writes pictures whose grey level is their number."""
  for i in numbers:
    path = pathlib.Path(pattern.format(i))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), i).save(path)


def rows(pattern="{i:03d}.png,{name}\n", numbers=range(9)):
  return "".join(
    pattern.format(i=i, k=i % 3, name=NAMES[i % 3], hot=np.eye(3, dtype=int)[i % 3])
    for i in numbers
  )


def write(text, path="set/labels.csv"):
  pathlib.Path(path).write_bytes(text.encode())


def classes(dataset, part="whole"):
  """Each picture's class name, by the picture's grey level."""
  split = getattr(dataset, part)
  levels = np.rint(split.images[:, 0, 0, 0] * 255).astype(int).tolist()
  return {i: dataset.class_names[k] for i, k in zip(levels, split.labels, strict=True)}


PLAIN = "filename,label\n" + rows()
TABLES = {
  "plain": PLAIN,
  "no header": rows(),
  "no header, class first": rows("{name},{i:03d}.png\n"),
  "no header, ids": rows("{i},{name}\n"),
  "BOM and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
  "CR": PLAIN.replace("\n", "\r"),
  "semicolons": "sep=;\n" + PLAIN.replace(",", ";"),
  "tabs": PLAIN.replace(",", "\t"),
  "quotes and spaces": '"File Name ", "CLASS"\n' + rows('"{i:03d}.png", " {name} "\n'),
  "blank rows": "\n,\n" + PLAIN.replace("\n", ",\n  \n") + ",,\n",
  "titles": "Labels\n\nRows,8\nName,Ann\n" + PLAIN,
  "reversed": "filename,label\n" + rows(numbers=range(8, -1, -1)),
  "ids": "id,label\n" + rows("{i:03d},{name}\n"),
  "ids without zeros": "id,label\n" + rows("{i},{name}\n"),
  "ids as floats": "image_id;label\n" + rows("{i}.0;{name}\n"),
  "another suffix": "image,label\n" + rows("{i:03d}.JPG,{name}\n"),
  "row numbers": ",id,w,label\n" + rows("{k},{i},4,{name}\n"),
  "relative paths": "path,label\n" + rows("./set/{i:03d}.png,{name}\n"),
  "Windows paths": "path,label\n" + rows("C:\\Users\\me\\{i:03d}.png,{name}\n"),
  "Label Studio": "annotation_id,annotator,choice,id,image,lead_time\n"
  + rows("{i},1,{name},{k},/data/upload/1/0a1b2c3d-{i:03d}.png,1.5\n"),
  "Label Studio, local": "choice,image\n"
  + rows("{name},/data/local-files/?d=my%20set%5C{i:03d}.png\n"),
  "Roboflow": "filename, cat, dog, sea lion\n"
  + rows("{i:03d}.png, {hot[0]}, {hot[1]}, {hot[2]}\n"),
  "ISIC": "image,cat,dog,sea lion\n"
  + rows("{i:03d},{hot[0]}.0,{hot[1]}.0,{hot[2]}.0\n"),
  "spaces after quotes": rows('"{i:03d}.png" ,"{name}" \n'),
  "notes over two lines": "file,label,notes\n" + rows('{i},{name},"a,\nb"\n'),
  "a column without a name": "file,label,\n" + rows("{i},{name},blurred\n"),
  "pandas's index": ",label\n" + rows(),
  "index and name": "Filename,Label,ClassName\n" + rows("{i:03d}.png,{k},{name}\n"),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_a_table_reads_the_same(form, caplog):
  pictures()
  write(TABLES[form])
  dataset = data.load("set")
  assert classes(dataset) == RIGHT and dataset.class_names == NAMES
  assert dataset.whole.stored.names == [f"{i:03d}.png" for i in range(9)]
  assert not caplog.text


@pytest.mark.parametrize("form", ["{k}", "{k}.0", "0{k}", "{k}e0"])
@pytest.mark.parametrize("header", ["", "id,label\n"])
def test_integers_are_class_indices(form, header):
  pictures()
  kept = [i for i in range(9) if i % 3 != 1]
  write(header + rows(f"{{i}},{form}\n", kept))
  dataset = data.load("set")
  assert dataset.whole.labels.tolist() == [0, 2] * 3 and not dataset.guessed_order
  assert classes(data.load("set", class_names=NAMES)) == {i: RIGHT[i] for i in kept}


def test_names_follow_the_model_and_may_hold_commas():
  pictures()
  write(PLAIN.replace("sea lion", '"Pepper,_bell"'))
  assert data.load("set").guessed_order
  dataset = data.load("set", model_classes=["dog", "Pepper,_bell", "ant", "cat"])
  assert dataset.whole.labels.tolist() == [3, 0, 1] * 3 and not dataset.guessed_order


def test_a_changed_table_changes_the_labels():
  pictures()
  for label in (0, 2):
    write(rows("{i},{k}\n", range(1, 9)) + f"0,{label}\n")
    assert data.load("set").whole.labels[0] == label


def test_what_is_left_out_is_named(caplog):
  pictures()
  text = PLAIN.replace("001.png", "gone.png").replace("002.png,sea lion", "002.png,n/a")
  write(text + "000.png,cat\n")
  assert classes(data.load("set")) == {i: RIGHT[i] for i in (0, 3, 4, 5, 6, 7, 8)}
  for part in ("gone.png (line 3)", "001.png, 002.png"):
    assert part in caplog.text


def test_a_missing_first_picture_is_no_header(caplog):
  pictures()
  write("gone.png,cat\n" + rows("{i},{name}\n"))
  assert classes(data.load("set")) == RIGHT and "gone.png (line 1)" in caplog.text


def test_a_title_without_a_header_is_named(caplog):
  pictures()
  write("Labels\n" + rows())
  assert classes(data.load("set")) == RIGHT and "Labels (line 1)" in caplog.text


def test_a_class_named_like_a_column_is_no_header():
  pictures()
  write(rows("{i},{name}\n").replace("dog", "photo"))
  assert classes(data.load("set"))[1] == "photo" and len(data.load("set").whole) == 9


def test_a_class_spelled_two_ways_is_one(caplog):
  pictures()
  write(PLAIN.replace("003.png,cat", "003.png,Cat."))
  assert (
    classes(data.load("set")) == RIGHT and "'Cat.' as 'cat' (line 5 " in caplog.text
  )


NUMBERED = "filename,label\n" + rows("{i:03d}.png,{k}\n", range(8))


@pytest.mark.parametrize(
  ("text", "message"),
  [
    (PLAIN + "000.png,dog\n", "line 2 .* says cat, but line 11 .* says dog"),
    (NUMBERED + "008.png,1.5\n", "Line 10 .* '1.5'"),
    (NUMBERED + "008.png,-1\n", "Line 10 .* '-1'"),
    (NUMBERED + "008.png,two\n", "Line 10 .* 'two'"),
    (NUMBERED + "008.png,99999\n", "line 10 of set.labels.csv is 99999"),
    (TABLES["Roboflow"].replace("1, 0, 0", "1, 1, 0", 1), "Line 2 .* cat, '1' for dog"),
    (TABLES["Roboflow"].replace("1, 0, 0", "x, 0, 0", 1), "Line 2 .* 'x'"),
    ("file,label,class\n" + rows("{i},{name},{i}\n"), "label, class could each"),
    ("file,a,b\n" + rows("{i},{name},x{i}\n"), "no column that is clearly the class"),
    ("file,label\nx.png,cat\n", "does not clearly name the pictures"),
    ("file,path,label\n" + rows("{i},{i:03d},a\n"), "does not clearly name"),
    ("file,animal\n" + rows(), 'under the header "label"'),
    ("Foto,Tierart\n" + rows(), 'under the header "label"'),
    ("file,source\n" + rows(), 'under the header "label"'),
    (rows("{i:03d}.png,{k},site\n"), 'under the header "label"'),
    ("file,label,is_valid\n" + rows("{i},{name},True\n"), "Line 2 .* split 'True'"),
    ("id;label\n" + rows("{i};{k},0\n"), "Line 3 .* '1,0'"),
    (PLAIN.replace(",", "|"), "does not clearly name the pictures"),
    (PLAIN.replace("sea lion", "Pepper, bell"), "Line 4 .* more than 2 cells"),
    (rows().replace("cat", "Pepper, bell"), "Line 1 .* more than 2 cells"),
    (PLAIN.replace("4.png,", '4.png,"'), "Line 6 .* open quote"),
    (PLAIN.replace("4.png,", '4.png,"').replace("7.png,dog", '7.png,dog"'), "Line 6 "),
    ("file,label,notes\n" + rows('{i},{name},"x\n'), "Line 2 .* open quote"),
    (PLAIN.replace("4.png,dog", "4.png,dog cat"), "Line 6 .* 'dog cat', not one"),
    (PLAIN.replace("4.png,dog", "4.png,sea lion|cat"), "Line 6 .* not one class"),
    (PLAIN.replace("4.png,dog", '4.png,"cat, sea lion"'), "Line 6 .* not one class"),
    (PLAIN.replace("4.png,dog", "4.png,['dog']"), "Line 6 .* not one class"),
    (NUMBERED + "008.png,7 9\n", "Line 10 .* '7 9', not one class"),
    ("file,tags\n" + rows("{i},clear {name}\n"), "Line 2 .* not one class"),
    ("file,label,split\n" + rows("{i},a,train\n")[:-3] + "\n", "Line 10 .* 'tra'"),
    ("", "does not clearly name the pictures"),
  ],
  ids=lambda value: value[-24:],
)
def test_an_ambiguous_table_names_line_and_cause(text, message):
  pictures()
  write(text)
  with pytest.raises(InputError, match=message):
    data.load("set")
  assert data.load("set", labels="none").whole.labels is None


@pytest.mark.parametrize(
  "names",
  [
    ("dog", "hot dog", "not hot dog"),
    ("apple", "banana", "rotten apple", "rotten banana"),
    ("Apple healthy", "Apple scab", "Potato healthy", "Potato scab"),
    ("T-shirt/top", "top", "[18, 25)", "Grade 1", "C", "C++"),
    ("orange", "juice", "orange_juice"),
    ("ski", "mask", "ski mask", *(f"thing {i}" for i in range(57))),
  ],
  ids=lambda names: names[2],
)
def test_names_of_several_words_are_one_class(names):
  pictures(numbers=range(len(names)))
  write("file,labels\n" + "".join(f'{i},"{name}"\n' for i, name in enumerate(names)))
  assert classes(data.load("set")) == dict(enumerate(names))


def test_one_cell_with_two_of_many_classes_is_refused():
  pictures(numbers=range(181))
  write("".join(f"{i}.png,c{i % 60}\n" for i in range(180)) + "180.png,c1 c2\n")
  with pytest.raises(InputError, match=r"Line 181 .* 'c1 c2'"):
    data.load("set")


@pytest.mark.parametrize("table_in_each_folder", [False, True])
def test_work_grows_in_proportion_to_the_rows(table_in_each_folder):
  """Every folder numbers its pictures alike. Calls are counted, as time varies."""
  calls = []
  for count in (10, 80):
    for folder in range(count):
      pictures(f"s{count}/images{folder}/{{}}.png", range(3))
      if table_in_each_folder:
        write(rows("{i},{name}\n", range(3)), f"s{count}/images{folder}/labels.csv")
    if not table_in_each_folder:
      paths = (f"C:/x/images{folder}/{{i}}.png,{{name}}\n" for folder in range(count))
      write("".join(rows(path, range(3)) for path in paths), f"s{count}/labels.csv")
    with cProfile.Profile() as profile:
      found = _detect.read(f"s{count}", "nhwc", None)
    assert found.train.labels.tolist() == [0, 1, 2] * count
    calls.append(pstats.Stats(profile).total_calls)
  assert calls[1] < 10 * calls[0]


def test_one_wide_row_does_not_widen_the_others():
  pictures()
  write(PLAIN + rows() * 100 + "total" + "," * 16_000)
  data.load("set")
  tracemalloc.start()
  try:
    assert classes(data.load("set")) == RIGHT
    assert tracemalloc.get_traced_memory()[1] < 10e6  # Padded rows take 115 MB.
  finally:
    tracemalloc.stop()


def test_another_encoding_is_refused():
  pictures()
  pathlib.Path("set/labels.csv").write_text(PLAIN + "é", encoding="cp1252")
  with pytest.raises(InputError, match=r"labels\.csv.*UTF-8"):
    data.load("set")


def test_a_contest_with_hidden_test_labels(caplog):
  pictures("set/train_images/{}.png")
  pictures("set/test_images/{}.png", range(3))
  write("id,label\n" + rows("{i},{name}\n"), "set/train.csv")
  write("id,label\n" + rows("{i},cat\n", range(3)), "set/sample_submission.csv")
  dataset = data.load("set")
  assert classes(dataset) == RIGHT
  assert all(name.startswith("train_images/") for name in dataset.whole.stored.names)
  assert "sample_submission.csv" in caplog.text and "test_images/0.png" in caplog.text


@pytest.mark.parametrize(
  ("folders", "tables"),
  [
    (("images", "images"), ("train.csv", "test.csv")),
    (("images", "images"), ("labels.csv", "test.csv")),
    (("train", "train"), ("train.csv", "val.csv")),
    (("train", "valid"), ("train/_classes.csv", "valid/_classes.csv")),
    (("train_images", "test_images"), ("labels.csv", "more_labels.CSV")),
  ],
)
def test_tables_or_folders_give_the_splits(folders, tables):
  for folder, table, numbers in zip(
    folders, tables, (range(6), (6, 7, 8)), strict=True
  ):
    pictures(f"set/{folder}/{{:03d}}.png", numbers)
    write(rows(numbers=numbers), f"set/{table}")
  dataset = data.load("set")
  assert classes(dataset, "train") == {i: RIGHT[i] for i in range(6)}
  assert classes(dataset, "test") == {i: RIGHT[i] for i in (6, 7, 8)}


def test_a_column_gives_the_splits():
  pictures()
  train, test = rows("{i},{name},train\n", range(6)), rows("{i},{name},test\n", [6, 7])
  write("id,label,split\n" + train + test)
  assert classes(data.load("set"), "test") == {6: "cat", 7: "dog"}


def test_a_missing_picture_is_not_its_namesake(caplog):
  pictures("set/images1/{}.png")
  pictures("set/images2/{}.png", [20])
  write(rows("images1/{i}.png,{name}\n") + "images2/0.png,dog\n")
  assert classes(data.load("set")) == RIGHT and "images2/0.png (line 10)" in caplog.text


def test_rows_for_a_folder_beside_the_data_set_are_left_out():
  pictures()
  write(rows("other/{i:03d}.png,cat\n") + rows("set/{i:03d}.png,{name}\n"))
  assert classes(data.load("set")) == RIGHT


def test_a_table_elsewhere_is_named_and_can_be_chosen():
  pictures()
  write(PLAIN, "labels.csv")
  with pytest.raises(InputError, match=r"labels\.csv may hold .* name it with"):
    data.load("set")
  assert classes(data.load("set", labels="labels.csv")) == RIGHT


@pytest.mark.parametrize("name", ["all.csv", "labels.csv"])
def test_a_chosen_table_and_a_second_folder(name):
  pictures("a/{:03d}.png", range(6))
  pictures("b/{:03d}.png", range(6, 9))
  write(PLAIN, name)
  expected = {i: RIGHT[i] for i in range(6, 9)}
  assert classes(data.load("a", "b", labels=name), "test") == expected
  write(rows(numbers=range(6)), "a/labels.csv")
  write(rows(numbers=range(6, 9)), "test.csv")
  assert classes(data.load("a", "b", labels="test.csv"), "test") == expected


def test_domains_with_a_table():
  pictures("set/photo/{:03d}.png", range(6))
  pictures("set/sketch/{:03d}.png", range(6, 9))
  write(PLAIN)
  dataset = data.load("set", labels="set/labels.csv", test_domain="sketch")
  assert classes(dataset, "test") == {i: RIGHT[i] for i in range(6, 9)}


def test_class_folders_stay_as_they_were_beside_a_table(caplog):
  for k, name in enumerate(NAMES):
    pictures(f"set/{name}/{{:03d}}.png", range(k, 9, 3))
  expected = data.load("set").whole.fingerprint()
  write(PLAIN)
  write("epoch,loss\n1,0.5\n2,0.4\n", "set/history.csv")
  write("file,photographer\n" + rows("{i:03d}.png,Ann\n"), "set/credits.csv")
  assert data.load("set").whole.fingerprint() == expected
  assert "labels.csv" in caplog.text and "history.csv" in caplog.text


@pytest.mark.parametrize(
  ("name", "text"),
  [
    ("sheet.csv", rows("{i:03d}.png,c{hot[0]}\n")),
    ("sheet.csv", PLAIN.replace("cat", "zebra")),
    ("sheet.csv", "file,label\n" + "".join(f"{i},{2 - i % 3}\n" for i in range(9))),
    ("sheet.csv", PLAIN.replace("cat", "cat, big")),
    ("sheet.csv", PLAIN.replace("3.png,cat", "3.png,cat dog")),
    ("sheet.csv", "id,label,split\n0,cat,train\n1,dog,test\n"),
    ("labels.csv", "file,animal\n" + rows()),
    ("metadata.jsonl", rows('{{"file_name": "{name}/{i:03d}.png", "label": "cat"}}\n')),
  ],
  ids=["coarser", "renamed", "order", "wide", "several", "splits", "unclear", "lines"],
)
def test_a_table_does_not_lose_to_class_folders(name, text):
  for k, folder in enumerate(NAMES):
    pictures(f"set/{folder}/{{:03d}}.png", range(k, 9, 3))
  write(text, f"set/{name}")
  with pytest.raises(InputError, match=f"{name}.*`labels='none'`"):
    data.load("set")
  assert classes(data.load("set", labels="none")) == RIGHT


def test_json_lines_in_each_split_folder():
  line = '{{"file_name": "{i}.png", "label": {k}, "boxes": [[1, 2]], "text": null}}\n'
  for split, numbers in (("train", range(6)), ("test", (6, 7, 8))):
    pictures(f"set/{split}/{{}}.png", numbers)
    write(rows(line, numbers), f"set/{split}/metadata.jsonl")
  dataset = data.load("set", class_names=NAMES)
  assert classes(dataset, "train") | classes(dataset, "test") == RIGHT
  assert sorted(classes(dataset, "test")) == [6, 7, 8]


JSON_LINES = rows('{{"label": "{name}", "file_name": "{i:03d}.png"}}\r\n\r\n')


@pytest.mark.parametrize("labels", [None, "set/metadata.jsonl"])
def test_json_lines_are_found_or_named(labels):
  pictures()
  write("\ufeff" + JSON_LINES, "set/metadata.jsonl")
  assert classes(data.load("set", labels=labels)) == RIGHT


@pytest.mark.parametrize(
  ("text", "message"),
  [
    (JSON_LINES.replace('"dog"', "[1, 2]", 1), "Line 3 .* not one class"),
    (JSON_LINES.replace('"dog"', "dog", 1), "line 3 is not one JSON object"),
    (JSON_LINES + "[1]", "line 19 is not one JSON object"),
    (JSON_LINES + "[" * 100_000, "line 19 is not one JSON object"),
    (JSON_LINES.replace("label", "text"), "no column that is clearly the class"),
    (rows('{{"pic": "{i:03d}.png", "k": {k}}}\n'), "no column that is clearly"),
  ],
  ids=range(6),
)
def test_faulty_json_lines_are_refused(text, message):
  pictures()
  write(text, "set/metadata.jsonl")
  with pytest.raises(InputError, match=message):
    data.load("set")


def test_the_first_release_ignored_tables():
  pictures()
  expected = data.load("set").whole.fingerprint()
  write(PLAIN)
  assert _load.load_as_first_release("set", None).whole.fingerprint() == expected
  assert data.load("set").whole.fingerprint() != expected


def test_numbers_in_one_split_and_names_in_the_other(caplog):
  pictures("set/train/{:03d}.png", range(6))
  write(rows("{i:03d}.png,{k}\n", range(6)), "set/train.csv")
  for k, name in enumerate(NAMES):
    pictures(f"set/test/{name}/{{}}.png", [6 + k])
  assert classes(data.load("set", class_names=NAMES), "train")[1] == "dog"
  assert not caplog.text
  assert data.load("set").class_names == NAMES and "`class_names=`" in caplog.text
