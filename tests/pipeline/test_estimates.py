"""What a long command says before it starts, and while it runs."""

import logging
import re

import pytest
from commands import BRIEF, SMALL, twinfuzz

from twinfuzz_jax import data, fuzzers, fuzzing, kernels, models
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline import _estimate


def test_a_long_command_lists_its_stages_first(tmp_path, monkeypatch):
  monkeypatch.setattr(_estimate, "_LONG", 0)
  monkeypatch.setattr(_estimate, "_seconds_a_pass", lambda *_: 0.1)
  flags = (f"--workdir={tmp_path}", *SMALL, *BRIEF, "--adversarial_fraction=0")
  log = twinfuzz("train", *flags).err
  images = int(re.search(r"(\d+) images to train on", log)[1])
  minutes = round(2 * images * 1.5 * 0.1 / 60)
  assert f"  Training the vulnerable model: {minutes} min\n  In all, about" in log
  assert log.index("In all") < log.index("Training the vulnerable model\n")
  assert "In all" not in twinfuzz("train", *flags).err


@pytest.mark.parametrize(
  ("seconds", "text"), [(0.2, "1 s"), (43, "40 s"), (200, "3 min"), (9000, "2.5 h")]
)
def test_a_duration_claims_little_precision(seconds, text):
  assert _estimate.duration(seconds) == text


def test_progress_in_a_log_file_is_plain_lines(monkeypatch, capsys, caplog):
  monkeypatch.setattr(_progress, "_LOG_SECONDS", 0)
  caplog.set_level(logging.INFO, _progress.log.name)
  with _progress.bar("hardening", 2, "steps") as bar:
    bar.update()
    bar.write("a logged line", file=bar.fp)
    bar.update()
  *lines, end = capsys.readouterr().err.split("\n")
  shape = r"  hardening: +\d+% (\d)/2 \[[\w:<?, ./]+\]"
  assert [re.sub(shape, r"\1", line) for line in lines] == [
    "0",
    "1",
    "a logged line",
    "2",
  ]
  assert not end


def test_fuzzing_with_no_number_of_cases_shows_a_plain_count(
  monkeypatch, capsys, caplog
):
  monkeypatch.setattr(_progress, "_LOG_SECONDS", 0)
  caplog.set_level(logging.INFO, _progress.log.name)
  split = data.load("sample").test[:8]
  model = models.create("lenet1", split.image_shape, 10)
  options = fuzzing.Options(max_mutations=8, batch_size=8, seed_attack=())
  fuzzing.fuzz(fuzzers.none(), model, split, kernels.Budget(0.1), options)
  assert re.search(r"\d images broken: \d+ cases", capsys.readouterr().err)
