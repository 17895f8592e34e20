"""Rewrites the tables of docs/claims.md and docs/studies.md from the kept results.

python -m experiments.papers.tables
"""

import functools
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence

from experiments.papers import claims, measures
from experiments.papers.measures import ATTACKS, SMALL, Side, attacked, robust, value

PAGES = [
  pathlib.Path(__file__).parents[2] / f"docs/{n}.md" for n in ("claims", "studies")
]

# From a row's flags. A column of counts is of the run, and a row of a model has none.
Column = Callable[..., Side]
Rows = Mapping[str, dict]
_COUNTS = ("Cases", "Faults", "Origins broken")


def column(measure: str, of: str = "retrained") -> Column:
  return lambda **flags: value(measure, **{"of": of} | flags)


def own(*names: str) -> dict[str, Column]:
  return {name: column(name, of="") for name in names}


def scored(**between: Column) -> dict[str, Column]:
  return {"Clean": column("Clean"), **between, "White-box": column("White-box")}


def by(flag: str, *values: str, **more: object) -> Rows:
  return {f"`{each}`": {flag: each, **more} for each in values}


def models(*names: str) -> Rows:
  return {name: {"of": name} for name in names}


def table(
  study: str, rows: Rows, columns: Mapping[str, Column], datasets: Sequence[str] = SMALL
) -> list[str]:
  """Means with their intervals. A row may name a `study` of its own."""

  def cell(dataset: str, title: str, study: str = study, **flags: object) -> str:
    figure = functools.partial(columns[title](**flags), white_box=False)
    if (found := measures.estimate(study, dataset, figure)) is None:
      return ""
    if title in _COUNTS:
      return f"{found.mean:,.0f}"
    scale, digits = (1, 2) if title.startswith("FOL") else (100, 1)
    reach = "" if found.reach is None else f" ± {scale * found.reach:.{digits}f}"
    return f"{scale * found.mean:.{digits}f}{reach}"

  lines = [f"| | | {' | '.join(columns)} |", "|---|---|" + "--:|" * len(columns)]
  for dataset in datasets:
    head = measures.DATASETS[dataset]
    for name, flags in rows.items():
      if any(cells := [cell(dataset, title, **flags) for title in columns]):
        lines.append(f"| {' | '.join([head, name, *cells])} |")
        head = ""
  return lines if lines[2:] else []


def _twinfuzz() -> dict[str, list[str]]:
  rows = models("vulnerable", "resistant", "control")
  rows |= by("fuzzer", "none", "noise", "twinfuzz", "robot", *measures.COVERAGE_FUZZERS)
  same = {a: functools.partial(attacked, ((a, a),)) for a in ATTACKS}
  across = functools.partial(attacked, measures.CROSSED)
  columns = scored(**same, Across=across) | own("Origins broken")
  ablations = by("label", "NoAM", "NoSS", "NoLIB", study="ablations")
  weights = {
    f"{beta}, {weight}": {"label": f"beta{beta}_lambda{weight}"}
    for beta in (0, 10)
    for weight in (0, 1, 10)
  }

  def larger(study: str, dataset: str, *attacks: str) -> list[str]:
    frozen = scored(**{a: column(f"Transfer, {a}") for a in attacks})
    return table(study, rows, frozen | own("Cases", "Origins broken"), [dataset])

  return {
    "same_attack": table("same_attack", rows | ablations, columns),
    "lenet4": table("lenet4", rows, columns),
    "beta_lambda": table(
      "beta_lambda",
      models("control") | by("label", "none") | weights,
      scored(bim=same["bim"]) | own("Faults", "Origins broken"),
    ),
    "cifar10": larger("cifar10", "cifar10", *ATTACKS),
    "pacs": larger("pacs", "pacs", "bim"),
    "imagenet": larger("imagenet", "imagenet_sample", "bim"),
  }


def _robot() -> dict[str, list[str]]:
  both, selectors = scored(Transfer=robust), ("random", "be_st", "km_st", "deepgini")
  chosen = {
    f"{name} cases, `{selector}`": {"fuzzer": source, "select": selector}
    for name, source in {
      "Attacks'": "none",
      **{f"`{each}`": each for each in measures.COVERAGE_FUZZERS},
    }.items()
    for selector in selectors
  }
  timed = [f"{name}_{s}s" for s in (4, 16) for name in ("robot", "adapt")]
  fols = {f"FOL, {m.split()[-1]}": column(m, of="") for m in measures.FOLS}
  faults = {f: column(f"On faults from {f}", of="") for f in measures.COVERAGE_FUZZERS}
  measured = {"Transfer": functools.partial(robust, of="")} | own("White-box")
  return {
    "fol": table("fol", by("label", "0%", "5%", "10%"), fols | measured),
    "selectors": table("selectors", models("resistant", "control") | chosen, both),
    "fuzzed_tests": table(
      "fuzzed_tests", by("label", "control", *selectors), faults | measured
    ),
    "equal_time": table(
      "equal_time",
      models("control") | by("label", "none", *timed),
      both | own("Cases", "Origins broken"),
    ),
  }


def _cagfuzz() -> dict[str, list[str]]:
  fuzzers = ("cagfuzz", "fgsm", "deephunter", "deepxplore")
  added = ("control", "copies", *(f"fgsm on {m}" for m in measures.LENETS), "cagfuzz")
  pgd = {"Transfer": column("Transfer, pgd", of="")}

  def on_each(measure: str) -> dict[str, Column]:
    return {
      model: functools.partial(column(measure, of=""), model=model)
      for model in measures.LENETS
    }

  errors = by("label", *fuzzers)
  for model in measures.LENETS[:2]:
    errors |= {
      f"{name}, {model}": flags | {"model": model, "study": "errors_lenets"}
      for name, flags in by("label", *fuzzers).items()
    }
  fresh = {
    f"{name}, {model}": flags | {"model": model}
    for model in reversed(measures.LENETS)
    for name, flags in by("label", "control", "origins", "cagfuzz").items()
  }
  return {
    "few_images": table(
      "few_images", by("label", *added), on_each("Clean") | pgd | own("White-box")
    ),
    "errors": table("errors", errors, own(*_COUNTS)),
    "fresh_weights": table(
      "fresh_weights", fresh, own("Clean", "On the cases") | pgd | own("White-box")
    ),
  }


def _lbt() -> dict[str, list[str]]:
  ranking = own("Fault share", "FDR of the first tenth", "APFD", "RAUC")
  rates = {rate: {"label": f"rate{rate}"} for rate in ("0.003", "0.01", "0.03", "0.1")}
  methods = {
    f"{attack}, {name}": flags
    for attack in ("fgsm", "jsma")
    for name, flags in by(
      "label", "random", "deepgini", "lbt", seed_attack=[attack]
    ).items()
  }
  retrained = scored(Transfer=column("Transfer, fgsm"))
  return {
    "rate": table("rate", rates, ranking),
    "targets": table("targets", models("control") | methods, ranking | retrained),
  }


@functools.cache
def tables() -> dict[str, list[str]]:
  judged = {
    "twinfuzz": claims.twinfuzz_claims(),
    "robot": claims.robot_claims(),
    "cagfuzz": claims.cagfuzz_claims(),
    "lbt": claims.lbt_claims(),
  }
  scores = _twinfuzz() | _robot() | _cagfuzz() | _lbt()
  return scores | {paper: claims.table(each) for paper, each in judged.items()}


def rewritten(page: str) -> str:
  """Each table follows a comment with its name."""

  def current(match: re.Match) -> str:
    return f"<!-- {match[1]} -->\n" + "".join(f"{x}\n" for x in tables()[match[1]])

  return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", current, page)


if __name__ == "__main__":
  for page in PAGES:
    page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
