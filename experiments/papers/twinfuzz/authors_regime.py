"""TwinFuzz's Tables 2 to 4 on LeNet-5, with the settings of the authors' code.

python -m experiments.papers.twinfuzz.authors_regime mnist 0

Run it for mnist and fashion_mnist, with seeds 0, 1 and 2. It needs all of both, and
each run takes 12 to 21 minutes of one EPYC core. The paper's baselines return on MNIST,
but its gains do not. docs/studies.md has the settings, and docs/claims.md the figures.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from experiments import keep
from experiments.papers.twinfuzz import authors_attacks
from experiments.papers.twinfuzz.authors_attacks import ATTACKS, accuracy
from twinfuzz_jax import (
  attacks,
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  repair,
  training,
)
from twinfuzz_jax.report import Run, _runs

STUDY = "authors_regime"
TRAINING_BUDGET = kernels.Budget(0.3)
FRESH_EPS = {"mnist": 0.3, "fashion_mnist": 0.1}  # As in our other studies.
CANDIDATES, CASES, FROZEN, FRESHLY_ATTACKED = 1000, 6000, 2000, 500
RATE = 1e-3


class Method(NamedTuple):
  fuzzer: fuzzing.Fuzzer
  agreement: bool = False  # Whether its seeds must pass each half of the monitor.
  ssim: bool = False


@functools.cache
def methods() -> dict[str, Method]:
  """None is held within a ball, since the authors' fuzzer is not."""

  def as_in_their_code(**changes: bool) -> fuzzing.Fuzzer:
    # Their code applies the monitor to the candidates alone, as `seeds` does here.
    settings = {"agreement": False, "quality": None, "record": "class_change"}
    fuzzer = fuzzers.twinfuzz(step_rule="raw", bounded=False, **settings, **changes)
    near = fuzzing.Filter("near", lambda child: child.relative_distance < 1)
    return fuzzer.replace(queue_filters=[near])

  twinfuzz = as_in_their_code()
  rivals = ("robot", "adapt", "dlfuzz", "deepxplore")
  return {
    "twinfuzz": Method(twinfuzz, True, True),
    "NoAM": Method(twinfuzz, False, True),
    "NoSS": Method(twinfuzz, True, False),
    "NoLIB": Method(as_in_their_code(lib=False), True, True),
    "noise": Method(as_in_their_code(random_signs=True), True, True),
    **{name: Method(getattr(fuzzers, name)(bounded=False)) for name in rivals},
  }


class Twins(NamedTuple):
  vulnerable: models.Classifier
  resistant: models.Classifier
  splits: list[data.Split]  # What the resistant one was trained on.


def train_twins(train: data.Split, seed: int) -> Twins:
  recipe = training.Recipe(epochs=10, schedule=optax.constant_schedule(RATE), seed=seed)
  fresh = models.create("lenet5", train.image_shape, 10, seed=seed)
  vulnerable = training.train(fresh, train, recipe)
  splits, rng = [train], np.random.default_rng(seed)
  for attack in (attacks.fgsm(), attacks.pgd(steps=10, step_size=1 / 8)):
    part = train[rng.permutation(len(train))[: len(train) // 5]]
    inputs = (vulnerable, part.images, part.labels, TRAINING_BUDGET)
    result = attacks.run(attack, *inputs, seed=seed)
    examples = data.from_arrays(result.images, part.labels)[result.success]
    splits.append(examples[: len(train) // 10])
  return Twins(vulnerable, training.train(vulnerable, splits, recipe), splits)


def seeds(
  method: Method, twins: Twins, candidates: data.Split, origins: data.Split
) -> data.Split:
  """The candidates that pass the method's monitor."""
  passes = np.ones(len(candidates), bool)
  if method.agreement:
    passes &= np.equal(*(evaluation.predict(twin, candidates) for twin in twins[:2]))
  if method.ssim:
    likeness = np.asarray(jax.vmap(kernels.ssim)(candidates.images, origins.images))
    passes &= likeness >= np.quantile(likeness, 0.25)
  return candidates[passes]


def measure(name: str, seed: int) -> Iterator[Run]:
  dataset = data.load(f"data/{name}")
  twins = train_twins(dataset.train, seed)
  frozen = {
    key: authors_attacks.successes(attack, twins.vulnerable, dataset.test, FROZEN)[0]
    for key, attack in ATTACKS.items()
  }
  config = {"dataset": f"data/{name}", "model": "lenet5", "seed": seed}
  config |= {"eps": FRESH_EPS[name], "norm": "linf"}

  def row(label: str, model: models.Classifier, attack: str = "", **counts: int) -> Run:
    on = (dataset.test, kernels.Budget(FRESH_EPS[name]))
    scores = evaluation.evaluate(
      model, *on, suite=evaluation.quick(), attack_size=FRESHLY_ATTACKED
    )
    values = keep.values(scores)
    values |= {f"{_runs.TRANSFER}, {k}": accuracy(model, v) for k, v in frozen.items()}
    flags = {"seed_attack": [attack]} if attack else {}
    return keep.row(config, label, values | counts, {}, **flags)

  def retrained(cases: data.Split | None, epochs: int = 2) -> models.Classifier:
    recipe = training.Recipe(epochs=epochs, learning_rate=RATE, seed=seed)
    return repair.retrain(twins.resistant, twins.splits, cases, recipe)

  yield row("resistant", twins.resistant)
  yield row("control", retrained(None))
  options = fuzzing.Options(num_cases=CASES, seed_attack=(), seed=seed)
  prepared = {
    label: method.fuzzer.prepare(twins.resistant, dataset.train, seed)
    for label, method in methods().items()
    if method.fuzzer.prepare
  }
  for key, attack in ATTACKS.items():
    made, origins = authors_attacks.successes(
      attack, twins.vulnerable, dataset.train, CANDIDATES
    )
    candidates = made.with_labels(origins.labels)
    copies = candidates[np.arange(CASES) % len(candidates)]
    yield row("none", retrained(copies), key, Seeds=len(candidates), Cases=CASES)
    for label, method in methods().items():
      start, cases = seeds(method, twins, candidates, origins), candidates[:0]
      if len(start):
        found = fuzzing.fuzz(
          *(method.fuzzer, twins.resistant, start, authors_attacks.BUDGET, options),
          vulnerable=twins.vulnerable,
          prepared=prepared.get(label),
        ).cases
        cases = authors_attacks.unchecked_split(found.images, found.labels)
      counts = {"Seeds": len(start), "Cases": len(cases)}
      yield row(label, retrained(cases), key, **counts)
      if (label, key) == ("twinfuzz", "deepfool"):
        # Most of the paper's gain is here, and it does not say how long it retrained.
        yield row("twinfuzz, 10 epochs", retrained(cases, 10), key, **counts)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("dataset", choices=FRESH_EPS)
  parser.add_argument("seed", type=int)
  arguments = parser.parse_args()
  kernels.use_all_cores()
  for run in measure(arguments.dataset, arguments.seed):
    keep.add(STUDY, [run])


if __name__ == "__main__":
  main()
