"""CAGFuzz's RQ2 again, keeping every child that is alike enough, not only the top five.

python -m experiments.papers.cagfuzz.all_children

Run it after errors.toml, whose models and CycleGANs it uses. Its rows join that study.
"""

from experiments import keep
from experiments.papers.cagfuzz import every_seed
from experiments.papers.cagfuzz.readings import READINGS, cells_of, prepared_by
from twinfuzz_jax import data, fuzzing, kernels, store
from twinfuzz_jax.report import Run

_OPTIONS = ("num_seeds", "correct_only", "max_mutations", "batch_size", "seed")


def measure(run: Run) -> Run:
  config = run.config
  stats = fuzzing.fuzz(
    every_seed.cagfuzz(top=20),
    store.read(run.source).model("vulnerable"),
    data.load(config["dataset"]).test,
    kernels.Budget(config["eps"]),
    fuzzing.Options(**{name: config[name] for name in _OPTIONS}),
    prepared=prepared_by(run),
  ).stats
  found = {"Origins broken": stats.origins_broken, "Seeds tried": stats.seeds_tried}
  return keep.row(config, f"{config['label']}, all children", found, run.terms[""])


if __name__ == "__main__":
  kernels.use_all_cores()
  for reading in READINGS:
    keep.add("errors", map(measure, cells_of(reading, "errors")))
