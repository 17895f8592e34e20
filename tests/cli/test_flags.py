"""Flags, help, and mistakes that need no earlier run."""

import json
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from commands import SMALL, snapshot, twinfuzz

from twinfuzz_jax import _files
from twinfuzz_jax.cli import _flags
from twinfuzz_jax.pipeline import settings


def test_a_crash_in_a_plug_in_shows_its_line_before_any_training(tmp_path, monkeypatch):
  source = (
    "from twinfuzz_jax import fuzzers\ndef make():\n"
    "  return fuzzers.twinfuzz(objective=lambda seen: seen.nope)\n"
  )
  (tmp_path / "broken_plug_in.py").write_text(source)
  monkeypatch.chdir(tmp_path)
  error = twinfuzz("run", "--fuzzer=broken_plug_in:make", *SMALL, code=3).err
  assert 'broken_plug_in.py", line 3' in error
  assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ("fuz", "Did you mean fuzz"),
    ("run --num_case=5", "num_cases"),
    ("run stray", "--name=value"),
    ("train --num_cases=5", "belongs to: run, fuzz"),
    ("run --flagfile=absent.cfg", "absent.cfg"),
    ("run --eps=8", "--eps=8/255"),
    ("run --eps=-1", "0 or more"),
    ("run --eps=nan", "--eps"),
    ("run --epochs=1.5", "whole number"),
    ("run --norm=l2", "Give --eps"),
    ("run --model=lenet6", "lenet5"),
    ("run --fuzzer=twinfuz", "Did you mean twinfuzz"),
    ("run --fuzzer=absent:make", "Cannot import"),
    ("run --fuzzer_args={beta:1}", "not JSON"),
    ('run --fuzzer_args={"betta":1}', "Did you mean beta"),
    ('run --fuzzer_args={"agreement":"false"}', "true or false"),
    ('run --fuzzer_args={"energy":0}', "from 1 to 1000"),
    ("run --seed_attack=bim,pdg", "Unknown attack 'pdg'"),
    ('run --attack_args={"stepz":1}', "Did you mean steps"),
    ("run --attacks=fab", "Unknown attack"),
    ("run --augment=spin", "crop, flip"),
    ("run --select=best", "random"),
    ("run --dataset=absent/folder", "absent/folder"),
    ("run --dataset=bright.npz", "[0, 1]"),
    ("run --dataset=cut.npz", "truncated"),
    ("run --dataset=bare.npz", "no labels"),
    ("run --seed_cases=bare.npz", "no array `images`"),
    ("retrain --cases=small.npz", "does not fit the model"),
    ("retrain --cases=eleven.npz", "out of range"),
    ("run --from=.", "not a work directory"),
    ("run --workdir=cut.npz", "not a folder"),
    ("run --workdir=.", "results.json exists"),
    ("run --vulnerable=x", "resistant twin"),
    ('run --select=dsa --method_args={"layer":"fc7"}', "Unknown layer"),
    ('prioritize --method_args={"rule":"mine"}', "target, published"),
    ("prioritize --max_queries=5", "--black_box"),
    ("train --process_id=0", "--coordinator"),
    ("evaluate", "no trained model"),
    ("sweep", "twinfuzz sweep FILE"),
    ("fuzz --coverage=nbc:5", "no parameter"),
    ("sweep absent.toml", "does not exist"),
    ("sweep cut.npz", "TOML"),
    ("sweep cut.npz --share=4/4", "0/4 to 3/4"),
    ("compare .", "Cannot read"),
    ("compare . --eps=0.1", "not a flag of `compare`"),
  ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(
  tmp_path, monkeypatch, arguments, message
):
  monkeypatch.chdir(tmp_path)
  np.savez("bright.npz", x_train=np.full((9, 28, 28), 200.0), y_train=np.arange(9))
  np.savez("bare.npz", x_train=np.random.default_rng(0).random((9, 28, 28)))
  np.savez("small.npz", images=np.zeros((9, 8, 8)), labels=np.arange(9))
  np.savez("eleven.npz", images=np.zeros((11, 28, 28)), labels=np.arange(11))
  pathlib.Path("cut.npz").write_bytes(pathlib.Path("bare.npz").read_bytes()[:999])
  pathlib.Path("results.json").write_text("mine")
  before = snapshot(tmp_path)
  error = twinfuzz(*arguments.split(), code=2).err
  assert message in error
  assert error.count("\n") == 1
  assert snapshot(tmp_path) == before


def test_help_lists_a_commands_own_flags_without_importing_jax():
  command = [
    sys.executable,
    "-X",
    "importtime",
    "-m",
    "twinfuzz_jax",
    "train",
    "--help",
  ]
  done = subprocess.run(command, capture_output=True, text=True, check=True)
  listed = set(re.findall(r"^  --(\w+)", done.stdout, re.M))
  assert listed == {
    name for name, flag in settings.FLAGS.items() if "train" in flag.commands
  }
  assert done.stdout.index("--epochs") < done.stdout.index("--layout")
  assert not re.search(r"\| +jax$", done.stderr, re.M)


NAMES = ["Tomato", "Pepper, bell", 'a 6" pot', "Épinard"]


@pytest.mark.parametrize(
  "text", ['Tomato, "Pepper, bell",a 6" pot,Épinard', json.dumps(NAMES), "names.txt"]
)
def test_any_class_name_can_be_given(text, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  pathlib.Path("names.txt").write_text("\r\n".join([*NAMES, ""]), "utf-8-sig")
  assert _flags.parse("run", [f"--class_names={text}"])[0] == {"class_names": NAMES}


def test_flagfiles_nest_and_may_have_a_byte_order_mark(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  pathlib.Path("a").write_text("--eps=0.05\r\n# Why.\r\n--flagfile=b\r\n", "utf-8-sig")
  pathlib.Path("b").write_text("--seed=3\n--flagfile=a\n--epochs=2")
  given, _ = _flags.parse("run", ["--flagfile", "a", "--seed=4"])
  assert given == {"eps": 0.05, "epochs": 2, "seed": 4}


def test_what_is_written_to_a_flagfile_reads_back(tmp_path):
  rng, letters = np.random.default_rng(0), [*'ab ,"\\#[=\n\t\u2028\udce9é']

  def word():
    return "".join(
      letters[i] for i in rng.integers(len(letters), size=rng.integers(1, 6))
    )

  defaults = {name: flag.default for name, flag in settings.FLAGS.items()}
  defaults = {k: v for k, v in defaults.items() if v is not None and k != "by"}
  for _ in range(200):
    values = defaults | {
      "label": word(),
      "class_names": [f"{word()}1", f"2{word()}"],
      "cases": f"/no/{word()}x",
      "fuzzer_args": {word(): word()},
      "eps": rng.random(),
    }
    text = settings.flagfile_text(settings.as_arguments(values))
    _files.write_text(tmp_path / "flags.cfg", text)
    assert _flags.parse("run", [f"--flagfile={tmp_path}/flags.cfg"])[0] == values
