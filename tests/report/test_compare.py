"""`compare`, on results whose statistics are known."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
from commands import results, twinfuzz
from scipy import stats

from twinfuzz_jax import selection

AWKWARD = ["a_b & 100% #1 {x} $y$ ~^\\", '[*<b>|"--é日本', "=1+1"]
CLEAN = {"control": [0.80, 0.85, 0.90], "a": [0.81, 0.87, 0.915], "b": [0.7, 0.9, 0.8]}


def model(clean, suite="quick"):
  return {
    "clean": clean,
    "transfer": {"bim": 0.5},
    "white_box": {"worst_case": 0.1},
    "sizes": {"clean": 200, "white_box": 100},
    "suite": suite,
    "attacks": [{"name": suite}],
  }


@pytest.fixture
def run(tmp_path):
  def write(method="a", seed=0, data="one", suite="quick", **config):
    found = {
      "format_version": 1,
      "config": {"fuzzer": method, "seed": seed, "eps": 0.1, "norm": "linf"} | config,
      "data": {"test_sha256": data},
      "fuzz": {"faults": 1000 + seed},
      "ranking": None,
      "models": {
        "control": model(CLEAN["control"][seed], suite),
        "retrained": model(CLEAN[method][seed], suite),
      },
    }
    folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
    folder.mkdir()
    (folder / "results.json").write_text(json.dumps(found))
    return folder

  return write


def compare(folder, *arguments):
  printed = twinfuzz("compare", *arguments, f"--workdir={folder}/out").out
  with (folder / "out/compare.csv").open(encoding="utf-8") as file:
    rows = {tuple(row[:4]): row[4:] for row in csv.reader(file)}
  return printed, rows


def test_means_and_paired_differences_match_scipy(run, tmp_path):
  runs = [run("a", seed) for seed in (0, 1, 2)] + [run("b", seed) for seed in (2, 1)]
  printed, rows = compare(tmp_path, *runs)
  assert "|  | control | a | b |" in printed
  assert "| Runs pooled | 3 | 3 | 2 |" in printed
  tests = {
    ("a", ""): stats.ttest_1samp(CLEAN["a"], 0),
    ("a", "control"): stats.ttest_rel(CLEAN["a"], CLEAN["control"]),
    ("b", "control"): stats.ttest_rel(CLEAN["b"][1:], CLEAN["control"][1:]),
  }
  for key, test in tests.items():
    ends = list(map(float, rows["", *key, "Clean"][1:3]))
    assert ends == pytest.approx(test.confidence_interval())
  assert (
    float(compare(tmp_path, *runs, "--control=b")[1]["", "a", "b", "Faults"][0]) == 0
  )
  kept = shutil.copy(tmp_path / "out/results.json", tmp_path / "kept.json")
  assert compare(tmp_path, kept) == (printed, rows)


def test_a_method_is_named_by_what_tells_it_apart(run, tmp_path):
  variants = [run(fuzzer_args={"beta": beta}, batch_size=beta) for beta in (1, 2)]
  _, rows = compare(tmp_path, *variants, run("b", fuzzer_args={}, batch_size=3))
  names = {column for _, column, _, measure in rows if measure == "Faults"}
  assert names == {"a, fuzzer_args.beta=1", "a, fuzzer_args.beta=2", "b"}
  assert rows["", "b", "", "Clean"] == ["0.7", "", "", "1"]


@pytest.mark.parametrize(
  ("other", "message", "axis"),
  [
    ({"eps": 0.3}, "eps (0.1 and 0.3)", "eps"),
    ({"suite": "standard"}, "suite (quick and standard)", "suite"),
    ({"data": "two", "dataset": "two"}, "test data", "dataset"),
  ],
)
def test_incomparable_scores_need_an_axis(run, tmp_path, other, message, axis):
  runs = (run(), run("b", **other))
  assert message in twinfuzz("compare", *runs, code=2).err
  _, rows = compare(tmp_path, *runs, f"--by={axis}")
  assert len({group for group, _, _, measure in rows if measure == "Clean"}) == 2


def test_mistakes_are_named_and_nothing_is_overwritten(run, tmp_path):
  first = run()
  mistakes = {
    "count twice": [run()],
    "Did you mean control": ["--control=contrl"],
    "Did you mean eps": ["--by=epss"],
    "belongs to something else": [f"--workdir={first}"],
  }
  for message, more in mistakes.items():
    assert message in twinfuzz("compare", first, *more, code=2).err


@pytest.fixture
def awkward(run, tmp_path):
  runs = [
    run(m, s, label=label)
    for m, label in zip("aba", AWKWARD, strict=True)
    for s in (0, 1)
  ]
  return compare(tmp_path, *runs)


def test_names_stay_text(awkward, tmp_path):
  printed, rows = awkward
  assert {column for _, column, _, _ in rows} >= {*AWKWARD[:2], "'=1+1"}
  assert "\\<b\\>\\|" in printed
  for file in ("compare.html", "plots/1-clean.svg"):
    assert "&lt;b&gt;" in (tmp_path / "out" / file).read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(awkward, tmp_path):
  main = r"\documentclass{article}\begin{document}\input{out/compare}\end{document}"
  (tmp_path / "main.tex").write_text(main)
  command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main"]
  done = subprocess.run(command, cwd=tmp_path, capture_output=True)
  assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_a_cell_counts_only_after_all_of_its_commands(run, tmp_path):
  cells = {run("a"): ["fuzz", "evaluate"], run("b"): ["fuzz"]}
  for cell, commands in cells.items():
    found = results(cell) | {"commands": [[name] for name in commands]}
    (cell / "results.json").write_text(json.dumps(found))
  sweep = {"cells": [cell.name for cell in cells], "commands": ["fuzz", "evaluate"]}
  (tmp_path / "results.json").write_text(json.dumps(sweep | {"format_version": 1}))
  said = twinfuzz("compare", tmp_path, f"--workdir={tmp_path}/out").err
  assert "run1 is left out" in said
  assert "run0" not in said


def test_a_rankings_fault_detection_is_that_of_its_first_tenth(run, tmp_path):
  folder, found = run(), selection.assess(np.arange(200) < 15)
  metrics = found._asdict() | {"ranking": found.ranking._asdict()}
  ranked = results(folder) | {"ranking": {"metrics": metrics}}
  (folder / "results.json").write_text(json.dumps(ranked))
  assert "| 75.0 |" in compare(tmp_path, folder)[0].split("FDR")[1].splitlines()[0]


def test_latex_splits_a_wide_table_and_loses_no_column(run, tmp_path):
  compare(tmp_path, *(run(label=f"method{i}") for i in range(6)))
  lines = (tmp_path / "out/compare.tex").read_text().splitlines()
  assert max(line.count("&") for line in lines) == 4
  assert all(f"method{i}" in "".join(lines) for i in range(6))


def test_a_run_beside_a_labelled_one_is_named_by_its_method(run, tmp_path):
  assert "| control | a | mine |" in compare(tmp_path, run(), run("b", label="mine"))[0]
