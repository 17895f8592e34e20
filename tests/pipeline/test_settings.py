"""What a flag's declaration brings about: keys, kept defaults and wording."""

import dataclasses
import json
import pathlib

import brightness
import pytest
from brightness import EVALUATE
from commands import results, twinfuzz

from twinfuzz_jax import fuzzing
from twinfuzz_jax.pipeline import engine, settings
from twinfuzz_jax.pipeline.stages import _scores

FUZZ = ("fuzz", "--fuzzer=none", "--image_size=8x8x1", "--num_cases=20", "--workdir=w")


@pytest.fixture
def flags(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  return brightness.folders("abcd"), brightness.model(range(4))


@pytest.mark.parametrize(
  ("read", "flag"),
  [
    (lambda job: job.settings.epochs, "--epochs"),
    (lambda job: job.methods.recipe(1), "--learning_rate"),
    (lambda job: job.methods.fuzzer, "--fuzzer"),  # It was built before the stage.
  ],
)
def test_a_stage_cannot_read_a_flag_outside_its_key(flags, monkeypatch, read, flag):
  run_stage = engine.run_stage
  monkeypatch.setattr(_scores, "score", lambda job, **_: read(job))
  monkeypatch.setattr(
    engine, "run_stage", lambda job, stage: job.methods.fuzzer and run_stage(job, stage)
  )
  error = twinfuzz(*EVALUATE, *flags, code=3).err
  assert flag in error and "is read by a stage whose key lacks it" in error


def test_declarations_name_only_what_exists():
  for flag in settings.FLAGS.values():
    assert {*flag.follows, flag.part_of or flag.name} <= settings.FLAGS.keys()
    assert set(flag.local_to) <= set(flag.commands) <= settings.COMMANDS.keys()


@pytest.mark.parametrize("finished", [True, False])
def test_a_directory_keeps_its_defaults_on_another_device(flags, monkeypatch, finished):
  def stop(*_):
    raise KeyboardInterrupt

  with monkeypatch.context() as patch:
    if not finished:
      patch.setattr(fuzzing.Campaign, "restore", stop)
    twinfuzz(*FUZZ, *flags, code=0 if finished else 130)
  with_defaults = fuzzing.with_defaults

  def larger(options, *rest):
    size = options.batch_size or 64
    return dataclasses.replace(with_defaults(options, *rest), batch_size=size)

  monkeypatch.setattr(fuzzing, "with_defaults", larger)
  twinfuzz(*FUZZ, *flags)
  twinfuzz(*FUZZ, *flags, "--workdir=new")
  assert [results(w)["config"]["batch_size"] for w in ("w", "new")] == [32, 64]
  assert not json.loads(pathlib.Path("w/stages.json").read_text())["begun"]


@pytest.mark.parametrize(
  ("library", "command_line"),
  [
    ("Pass `layout='nchw'`.", "Pass --layout=nchw."),
    ("Give `input_shape=`, or `test=`.", "Give --image_size, or --test_dataset."),
    ("the fuzzer's `quality=None`", """--fuzzer_args='{"quality": null}'"""),
    ("Raise the method's `rate=`.", "Raise rate in --method_args."),
    ("`model` has no `steps=`.", "`model` has no `steps=`."),
  ],
)
def test_the_librarys_keywords_become_flags(library, command_line):
  assert settings.as_flags(library) == command_line
