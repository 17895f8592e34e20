"""Gathers runs' results, and writes the tables and plots that compare them."""

import collections
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from twinfuzz_jax import _errors, _files, report, store
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import _results, commands, engine, settings
from twinfuzz_jax.pipeline.sweeps import _sweep

_PAGE, _MARKDOWN, _LATEX, _CSV = (f"compare.{x}" for x in ("html", "md", "tex", "csv"))
_REMEDY = "Give work directories, a sweep's folder, or their results.json files."
# They name a run only if nothing else does, since their defaults follow other flags.
_LAST = settings.where(lambda flag: flag.computed)


def _is_finished(sweep: pathlib.Path, cell: str, wanted: list[str]) -> bool:
  """A cell has results after each of its commands, but counts only after them all."""
  file = sweep / cell / store.RESULTS
  if not file.exists() or (sweep / _sweep.FAILURE.format(cell)).exists():
    return False
  done = _files.read_json(file, store.FORMAT_VERSION, _REMEDY)["commands"]
  return collections.Counter(wanted) <= collections.Counter(c[0] for c in done)


def read_runs(path: pathlib.Path) -> Iterator[report.Run]:
  file = path / store.RESULTS if path.is_dir() else path
  if not file.exists():
    raise _errors.InputError(f"{file} does not exist. {_REMEDY}")
  results = _files.read_json(file, store.FORMAT_VERSION, _REMEDY)
  if "cells" in results:
    for name in results["cells"]:
      if _is_finished(file.parent, name, results["commands"]):
        yield from read_runs(file.parent / name)
      else:
        log.warning("The cell %s is left out: it is not finished.", name)
  elif "runs" in results:  # An earlier comparison keeps all that it read.
    yield from (report.Run(**each) for each in results["runs"])
  else:
    if "contents" not in results:  # Release 0.1 kept them in its manifest alone.
      results["contents"] = _results.contents(store.Workdir.open(file.parent))
    try:
      yield from report.runs_of(str(path), cast(store.Results, results))
    except (AttributeError, KeyError, TypeError) as error:
      raise _errors.InputError(f"{file} holds no run's results. {_REMEDY}") from error


def compare(paths: Sequence[str], given: Mapping[str, Any]) -> commands.Outcome:
  unique = {pathlib.Path(each).resolve(): pathlib.Path(each) for each in paths}
  runs = [run for path in unique.values() for run in read_runs(path)]
  if not runs:
    raise _errors.InputError(f"There is nothing to compare. {_REMEDY}")
  by = given.get("by", [])
  for name in by:
    if name.partition(".")[0] not in (*settings.FLAGS, report.TRAINING_EPS):
      raise _errors.unknown("flag in --by", name, settings.FLAGS)
  runs = report.with_training_eps(runs)
  # Asked to score at several eps, a directory needs a table for each.
  if report.TRAINING_EPS in runs[0].config and len({r.config["eps"] for r in runs}) > 1:
    by = list(dict.fromkeys([*by, "eps"]))
  order = sorted(settings.FLAGS, key=lambda name: (name != "label", name in _LAST))
  groups = report.pool(runs, by, order, given.get("control"))

  folder = pathlib.Path(given.get("workdir") or commands.new_folder())
  plots = report.comparison_plots(groups, report.swept_curves(runs, by, order, _LAST))
  commands.check_free(folder, "runs", _PAGE, _MARKDOWN, _LATEX, _CSV, "plots")
  results = {
    "format_version": store.FORMAT_VERSION,
    "config": {"by": by, "control": given.get("control")},
    "versions": engine.versions(),
    "runs": [run._asdict() for run in runs],
  }
  _files.write_json(folder / store.RESULTS, results)
  _files.write_text(folder / _PAGE, report.comparison_page(groups, plots, runs))
  _files.write_text(folder / _MARKDOWN, text := report.comparison_markdown(groups))
  _files.write_text(folder / _LATEX, report.comparison_latex(groups))
  with _files.atomic(folder / "plots") as partial:
    partial.mkdir()
    for name, text_of_file in report.comparison_files(plots).items():
      _files.write_text(partial / name, text_of_file)
  head, *rows = report.comparison_records(groups)
  with store.table_writer(folder / _CSV, head) as table:
    for row in rows:
      table.writerow(store.as_text(x) if isinstance(x, str) else x for x in row)
  return commands.Outcome(f"{text}\nReport: {folder / _PAGE}", 0)
