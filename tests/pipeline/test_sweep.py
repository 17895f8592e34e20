"""Sweeps: their files, their shared stages, their failures and their resuming."""

import pathlib
import signal

import pytest
from commands import BRIEF, FEW, SMALL, outcome, results, snapshot, twinfuzz

from twinfuzz_jax.cli import _flags
from twinfuzz_jax.fuzzing._engine import _candidates
from twinfuzz_jax.pipeline.engine import _checkpoints
from twinfuzz_jax.pipeline.sweeps import _grid

EXPERIMENTS = pathlib.Path(__file__).parents[2] / "experiments"
GRID = """
commands = ["fuzz"]
[flags]
flagfile = "base.cfg"
[grid]
variant = [
  { label = "broken", fuzzer = "nope" },
  { fuzzer = "none" },
  { fuzzer = "none", seed_attack = "fgsm" },
]
"""


def write(folder, text):
  (folder / "base.cfg").write_text("\n".join([*SMALL, *BRIEF, *FEW]))
  (folder / "grid.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
  return folder / "grid.toml"


def cells(folder, text, **given):
  return _grid.read(write(folder, text), _flags.of_a_cell, given)


def test_a_grid_crosses_flags_single_keys_and_tables(tmp_path):
  text = """
  commands = ["run --noharden", "evaluate"]
  flags = { eps = "8/255", epochs = 3, fuzzer_args = { energy = 3 } }
  [grid]
  seed = [0, 1]
  fuzzer_args.beta = [0, 2.5]
  variant = [{ label = "a/b" }, { fuzzer_args = '{"quality": null}' }]
  """
  found = cells(tmp_path, text, epochs=5)
  assert len({cell.name for cell in found}) == 8
  assert found[0].name.startswith("seed=0,fuzzer_args.beta=0,a_b-")
  keywords = {"energy": 3, "beta": 2.5, "quality": None}
  flags = {"eps": 8 / 255, "epochs": 5, "seed": 1, "fuzzer_args": keywords}
  assert found[-1].commands == [("run", flags | {"harden": False}), ("evaluate", flags)]


def test_a_flagfile_yields_to_the_flags_that_the_file_writes(tmp_path):
  (tmp_path / "pair.cfg").write_text("--epochs=10\n--eps=0.3\n--seed=5\n")
  text = """
  flags = { epochs = 2 }
  grid = { seed = [1], pair = [{ flagfile = "pair.cfg" }] }
  """
  (cell,) = cells(tmp_path, text)
  assert cell.commands == [("run", {"epochs": 2, "eps": 0.3, "seed": 1})]


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("[gird]", "Did you mean grid"),
    ("[grid]\nsed = [1]", "Did you mean seed"),
    ("[grid]\nseed = 1", "must be a list"),
    ("[grid]\nseed = [1, 1]", "Two cells"),
    ("[grid]\nseed = [-1]", "--seed=-1"),
    ("[grid]\nepochs = [1]", "the grid varies it"),
    ("[flags]\nworkdir = 'a'", "workdir"),
    ("[flags]\neps.a = 1", "--eps"),
    ("commands = 'run'", "must be a list"),
    ("commands = ['sweep']", "Unknown command"),
    (f"[grid]\nseed = {[*range(101)]}\neps = {[*range(101)]}", "over the limit"),
  ],
  ids=lambda text: text[:20],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
  flags = (write(tmp_path, text), "--epochs=1", f"--workdir={tmp_path}/out")
  assert message in twinfuzz("sweep", *flags, code=2).err
  assert not (tmp_path / "out").exists()


def test_a_dry_run_shows_shared_stages_mistakes_and_missing_inputs(tmp_path):
  flags = ("sweep", write(tmp_path, GRID), "--dry_run", f"--workdir={tmp_path}/out")
  broken, first, second, _ = twinfuzz(*flags, code=2).out.splitlines()
  assert "Unknown fuzzer" in broken
  assert "makes vulnerable, adversarial, resistant, fuzz; reuses 0" in first
  assert "makes fuzz; reuses 3" in second
  printed = twinfuzz(*flags, "--share=1/2", "--dataset=data/absent").out
  assert printed.endswith(
    f"2 cells in {tmp_path}/out, each running: fuzz\nMissing: data/absent\n"
  )
  assert not (tmp_path / "out").exists()


def test_a_sweep_shares_stages_passes_a_failure_and_resumes(tmp_path, monkeypatch):
  out = tmp_path / "out"
  flags = ("sweep", write(tmp_path, GRID), f"--workdir={out}")
  offer = _checkpoints._Slot.offer

  def stop_in_the_last_cell(*arguments, **keywords):
    if any(out.glob("*fgsm")):
      signal.raise_signal(signal.SIGTERM)
    offer(*arguments, **keywords)

  monkeypatch.setattr(_checkpoints._Slot, "offer", stop_in_the_last_cell)
  assert twinfuzz(*flags, code=143).err.count("Training the vulnerable") == 1
  monkeypatch.undo()
  before = snapshot(out / "fuzzer=none/models")
  done = twinfuzz(*flags, code=2)
  assert "2 of 3 cells are done" in done.out
  assert "Unknown fuzzer" in (out / "failures/broken.txt").read_text()
  assert snapshot(out / "fuzzer=none/models") == before
  last = out / "fuzzer=none,seed_attack=fgsm"
  assert (
    results(last)["stages"]["resistant"]
    == results(out / "fuzzer=none")["stages"]["resistant"]
  )

  alone = tmp_path / "alone"
  twinfuzz("fuzz", f"--flagfile={last}/flags.cfg", f"--workdir={alone}")
  assert outcome(last) == outcome(alone)
  compared = twinfuzz("compare", out, f"--workdir={tmp_path}/table")
  assert "broken is left out" in compared.err
  assert "| default | seed\\_attack=fgsm |" in compared.out
  assert (
    "belongs to something else"
    in twinfuzz(*flags[:2], f"--workdir={alone}", code=2).err
  )


@pytest.mark.slow
def test_cells_share_candidates_only_if_they_would_craft_the_same(
  tmp_path, monkeypatch
):
  text = """
  commands = ["fuzz"]
  flags = { flagfile = "base.cfg", fuzzer = "none", seed_attack = "pgd" }
  grid.variant = [
    { label = "first", num_cases = 64, batch_size = 32 },
    { label = "same", num_cases = 96, batch_size = 16 },
    { label = "other", num_cases = 64, batch_size = 32, attack_args.steps = 2 },
  ]
  """
  craft, crafted = _candidates.Source._craft, []

  def counting(self, attacks, rows, *more):
    crafted.append(len(rows))
    return craft(self, attacks, rows, *more)

  monkeypatch.setattr(_candidates.Source, "_craft", counting)
  out, alone = tmp_path / "out", tmp_path / "alone"
  twinfuzz("sweep", write(tmp_path, text), f"--workdir={out}")
  assert crafted == [32, 32, 16, 16, 32, 32]
  twinfuzz("fuzz", f"--flagfile={out}/same/flags.cfg", f"--workdir={alone}")
  assert outcome(out / "same") == outcome(alone)


def test_curves_can_be_read_by_tensorboard(tmp_path):
  events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
  twinfuzz("fuzz", *SMALL, *BRIEF, *FEW, "--tensorboard", f"--workdir={tmp_path}")

  def curve(stage, name):
    points = (
      events.EventAccumulator(f"{tmp_path}/tensorboard/{stage}").Reload().Tensors(name)
    )
    return [
      (
        p.step,
        memoryview(p.tensor_proto.tensor_content).cast("f").tolist()
        or list(p.tensor_proto.float_val),
      )
      for p in points
    ]

  (_, first), *_, (steps, last) = curve("vulnerable", "loss")
  assert steps == 2 * 15  # Epochs of 950 images.
  assert last < first
  fuzz = results(tmp_path)["fuzz"]
  assert curve("fuzz", "faults")[-1] == (fuzz["mutations"], [fuzz["faults"]])


def test_the_manuals_grid_has_a_cell_for_each_seed_and_method(tmp_path):
  page = (EXPERIMENTS.parent / "docs/experiments.md").read_text()
  found = cells(tmp_path, page.split("```toml")[1].split("```")[0])
  assert len(found) == 9
  assert found[-1].commands[0][1]["fuzzer_args"] == {"beta": 0}


@pytest.mark.parametrize(
  "file",
  sorted([*EXPERIMENTS.rglob("*.toml"), *EXPERIMENTS.rglob("*.cfg")]),
  ids=lambda p: p.name,
)
def test_every_experiment_parses_and_plans(file, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(EXPERIMENTS.parent)
  if file.suffix == ".cfg":
    file = write(tmp_path, f"flags.flagfile = '{file}'")
  assert "cells in" in twinfuzz("sweep", file, "--dry_run").out
