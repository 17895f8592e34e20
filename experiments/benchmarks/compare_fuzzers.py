"""All eight fuzzers and the noise control, at equal time and at equal mutations.

python -m experiments.benchmarks.compare_fuzzers runs/default_run-0

It takes the work directory of a default `twinfuzz run`, and fuzzes its plain and its
hardened model from clean training images of the full Fashion-MNIST, at eps 0.1.
TwinFuzz and its control pair the plain model with the resistant twin, and the hardened
with the plain one. Prepared models are kept in that directory's `prepared/`. FGSM and
PGD-20 attack one image after another, as baselines.
"""

import argparse
import json
import pathlib
import resource

import numpy as np

from experiments import RESULTS
from experiments.benchmarks import hunt
from twinfuzz_jax import (
  attacks,
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  store,
)
from twinfuzz_jax.pipeline import engine
from twinfuzz_jax.report import _plots

NAMES = ["hunt", "twinfuzz", "noise", "robot", "cagfuzz", "deepxplore", "dlfuzz"]
NAMES += ["adapt", "deephunter"]
CRITERIA = [evaluation.Criterion(n) for n in ("nc", "kmnc", "nbc", "snac", "tknc")]
SECONDS, MUTATIONS = 5, 10_000
BUDGET = kernels.Budget(0.1)


def prepared(name: str, subject: str, workdir: pathlib.Path, train: data.Split) -> dict:
  if not (prepare := getattr(fuzzers, name)().prepare):
    return {}
  # Only DeepHunter's neuron ranges depend on the subject.
  folder = (
    workdir / "prepared" / (f"{name}-{subject}" if name == "deephunter" else name)
  )
  if not folder.exists():
    model = models.load(workdir / "models" / subject)
    store.write_prepared(folder, prepare(model, train, 0))
  return store.read_prepared(folder)


def measure(fuzzer, model, train, ranges, extras, **limit) -> dict:
  options = fuzzing.Options(seed_attack=(), **limit)
  cases, stats = fuzzing.fuzz(fuzzer, model, train, BUDGET, options, **extras)
  shares = evaluation.coverage(model, data.from_arrays(cases.images), CRITERIA, ranges)
  kept = ("seconds", "mutations", "cases", "faults", "origins_broken", "pairs_confused")
  return {
    **{k: getattr(stats, k) for k in (*kept, "mean_ssim", "mean_distance")},
    "coverage": {c.name: share for c, share in zip(CRITERIA, shares, strict=True)},
    "timeline": [(round(p[0], 2), p[1], p[4]) for p in stats.timeline],
  }


def show(found: dict) -> None:
  """Writes the plots, and prints the tables of the docs."""
  for subject in ("plain", "hardened"):
    print(f"\n{subject}")
    for name, run in found[subject].items():
      timed, counted = run["equal_time"], run["equal_mutations"]
      cells = [f"`{name}`", f"{timed['mutations'] / timed['seconds']:,.0f}"]
      for each in (timed, counted):
        cells += [f"{each['origins_broken']:,}", f"{each['pairs_confused']}"]
        cells += [f"{100 * each['coverage'][k]:.0f}" for k in ("nc", "kmnc")]
        cells += [f"{each['mean_ssim'] or 0:.2f}"]
      print(f"| {' | '.join(cells)} |")
    for limit, axis, label in (("time", 0, "seconds"), ("mutations", 1, "mutations")):
      series = {
        name: np.transpose([(0, 0, 0), *run[f"equal_{limit}"]["timeline"]])[[axis, 2]]
        for name, run in found[subject].items()
      }
      if limit == "time":
        baselines = found["baselines"][subject].items()
        series |= {name: np.transpose([(0, 0), *line]) for name, line in baselines}
      plot = _plots.lines(series, label, f"images broken, {subject} model")
      (RESULTS / f"fuzzers_{subject}_{limit}.svg").write_text(_plots.standalone(plot))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("workdir", type=pathlib.Path)
  parser.add_argument("--only", choices=NAMES, help="measure just this one again")
  arguments = parser.parse_args()
  workdir, only = arguments.workdir, arguments.only
  kernels.use_all_cores()
  train = data.load("data/fashion_mnist").train.hold_out(1 / 60)[0]
  plain, resistant, hardened = (
    models.load(workdir / "models" / n) for n in ("vulnerable", "resistant", "hardened")
  )
  subjects = {
    "plain": ("vulnerable", plain, {"resistant": resistant}),
    "hardened": ("hardened", hardened, {"vulnerable": plain}),
  }
  made = {name: getattr(fuzzers, name)() for name in ([only] if only else NAMES)}
  found = json.loads((RESULTS / "fuzzers.json").read_text()) if only else {}
  found["versions"] = engine.versions()
  for subject, (stored, model, twin) in subjects.items():
    ranges = evaluation.neuron_ranges(model, train)
    found.setdefault(subject, {})
    found.setdefault("baselines", {})[subject] = {
      attack.name: hunt.one_by_one(attack, model, train, BUDGET, SECONDS)[0]
      for attack in (attacks.fgsm(), attacks.pgd())
    }
    for name, fuzzer in made.items():
      extras = {"prepared": prepared(name, stored, workdir, train)}
      inputs = (
        fuzzer,
        model,
        train,
        ranges,
        extras | (twin if fuzzer.needs_twin else {}),
      )
      found[subject][name] = {
        "equal_time": measure(*inputs, max_seconds=SECONDS),
        "equal_mutations": measure(*inputs, max_mutations=MUTATIONS),
      }
  peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
  found["peak_gb"] = max(peak, found.get("peak_gb", 0))
  (RESULTS / "fuzzers.json").write_text(json.dumps(found) + "\n")
  show(found)


if __name__ == "__main__":
  main()
