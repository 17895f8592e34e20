"""Which way of repairing a model gains most in the same time.

python -m experiments.benchmarks.repair fashion_mnist 0

Run it for fashion_mnist and pacs, with seeds 0, 1 and 2. Every method starts from the
resistant twin, and gets the processor time that hardening under the ball took. One that
makes cases spends a quarter of it on them, and the rest on retraining. No time includes
compilation. PACS needs the extra `hub`. A run takes about 10 minutes of one Xeon core,
and 15 for PACS. The figures are in docs/results.md.
"""

import argparse
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from experiments import keep
from experiments.benchmarks import camera_hardeners
from twinfuzz_jax import (
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  repair,
  threats,
  training,
)
from twinfuzz_jax.report import Run, _runs

STUDY = "repair"
FUZZING_SHARE = 0.25
_TIMED_SECONDS = 4  # A shorter trial is too noisy to predict from.

# From seconds to the model, and what else its row records.
Repair = Callable[[float], tuple[models.Classifier, dict[str, float]]]


class Task(NamedTuple):
  dataset: data.Dataset
  start: models.Classifier
  name: str  # Of the model.
  budget: kernels.Budget
  recipe: training.Recipe  # For the twins. Repair takes its rate and batch size.
  hardening: training.Recipe  # Under the ball. It sets the time of the others.
  is_attacked: bool


def fashion_mnist(seed: int) -> Task:
  dataset = data.load("data/fashion_mnist")
  start = models.create("lenet5", dataset.train.image_shape, 10, seed=seed)
  recipes = (training.Recipe(epochs=epochs, seed=seed) for epochs in (5, 3))
  return Task(dataset, start, "lenet5", kernels.Budget(0.1), *recipes, True)


def pacs(seed: int) -> Task:
  """Its test split is the sketches, which no model learns from."""
  dataset = data.load("data/pacs", test_domain="sketch", image_size=(64, 64))
  name, shape = "hf:timm/resnet18.a1_in1k", dataset.train.image_shape
  start = models.with_new_classes(
    models.load(name), dataset.class_names, seed=seed, input_shape=shape
  )
  recipe = training.Recipe(epochs=3, learning_rate=5e-4, batch_size=32, seed=seed)
  hardening = dataclasses.replace(recipe, epochs=1)
  return Task(dataset, start, name, kernels.Budget(2 / 255), recipe, hardening, False)


def timed(work: Callable[..., object], *arguments: object) -> tuple[object, float]:
  began = time.process_time()
  return work(*arguments), time.process_time() - began


def resized(splits: Sequence[data.Split], total: float, seed: int) -> list[data.Split]:
  """So many images in all. Each is repeated equally often, to within one."""
  rng, share = np.random.default_rng(seed), total / sum(map(len, splits))
  return [s[np.resize(rng.permutation(len(s)), round(share * len(s)))] for s in splits]


def within(
  train: Callable[[list[data.Split]], models.Classifier],
  splits: Sequence[data.Split],
  seed: int,
) -> Callable[..., models.Classifier]:
  """Measures the pace of `train`, and returns it as a function of the seconds."""

  def time_for(size: int) -> float:
    return timed(train, resized(splits, size, seed))[1]

  few = many = sum(map(len, splits)) // 32
  # The first calls compile. Each also takes a time that does not grow with its images.
  short = long = min(time_for(few) for _ in range(3))
  while long - short < _TIMED_SECONDS:
    many *= 3
    long = time_for(many)
  fitting = np.poly1d(np.polyfit([short, long], [few, many], 1))
  return lambda seconds, *more: train(resized([*splits, *more], fitting(seconds), seed))


def compiled(campaign: Callable[[], fuzzing.Campaign]) -> Iterator[fuzzing.Cases]:
  """A campaign that has done no work yet, after a first step of one just like it."""
  list(itertools.islice(campaign(), 2))
  steps = iter(campaign())
  next(steps)  # The first is empty, and traces the parts.
  return steps


def cases_within(seconds: float, steps: Iterator[fuzzing.Cases]) -> data.Split:
  began, found = time.process_time(), []
  for cases in steps:
    found.append(cases)
    if time.process_time() - began >= seconds:
      break
  return data.from_arrays(
    np.concatenate([cases.images for cases in found]),
    np.concatenate([cases.labels for cases in found]),
  )


def differentiable(camera: dict[str, threats.Threat]) -> threats.Threat:
  return threats.any_of(
    {k: t for k, t in camera.items() if threats.is_differentiable(t)}
  )


def repairs(
  task: Task,
  vulnerable: models.Classifier,
  resistant: models.Classifier,
  splits: list[data.Split],
) -> Iterator[tuple[str, Repair]]:
  """Each is compiled by the time that it is yielded. Run it before taking the next."""
  train, seed = task.dataset.train, task.recipe.seed
  once = dataclasses.replace(task.recipe, epochs=1)
  retrain = within(lambda s: repair.retrain(resistant, s, None, once), splits, seed)
  yield "control", lambda seconds: (retrain(seconds), {})

  num_cases = {}

  def on_cases(label: str, steps: Iterator[fuzzing.Cases], seconds: float) -> tuple:
    cases, spent = timed(cases_within, FUZZING_SHARE * seconds, steps)
    num_cases[label] = len(cases)
    counts = {"Cases": len(cases), "Seconds on cases": spent}
    return retrain(seconds - spent, cases), counts

  camera = threats.camera(train.image_shape)
  smooth = differentiable(camera)
  from_clean = fuzzers.twinfuzz().replace(seed_attack=())
  for label, fuzzer, threat in (
    ("none", fuzzers.none(), task.budget),
    ("twinfuzz", fuzzers.twinfuzz(), task.budget),
    ("twinfuzz, clean", from_clean, task.budget),
    ("hunt", fuzzers.hunt(), task.budget),
    # From clean images: to attack them under every threat would use up the time.
    ("twinfuzz, threats", from_clean, smooth),
    ("noise, threats", fuzzers.noise().replace(seed_attack=()), smooth),
  ):
    # Small steps let a costly model stop close to the time.
    batch_size = 256 if task.is_attacked else 16
    options = fuzzing.Options(max_seconds=1e6, batch_size=batch_size, seed=seed)
    if label == "twinfuzz":
      # Its twins rarely agree, so it could spend all its time on attacking images to
      # fill one step. Half as many as `none` attacked leave half the time to mutate.
      options = dataclasses.replace(options, num_seeds=num_cases["none"] // 2)
    inputs = (fuzzer, resistant, train, threat, options)
    campaign = functools.partial(fuzzing.Campaign, *inputs, vulnerable=vulnerable)
    yield label, functools.partial(on_cases, label, compiled(campaign))

  threat = threats.any_of(camera)
  hardener = repair.augment(threat)
  augmented = within(
    lambda s: (
      repair.harden(resistant, *s, train[:0], threat, hardener, once).classifier
    ),
    [train],
    seed,
  )
  yield "harden, camera", lambda seconds: (augmented(seconds), {})


def measure(name: str, task: Task) -> Iterator[Run]:
  (train, test), seed = (task.dataset.train, task.dataset.test), task.recipe.seed
  vulnerable = training.train(task.start, train, task.recipe)
  examples = training.adversarial_examples(vulnerable, train, task.budget, seed=seed)
  splits = [train, examples]
  resistant = training.train(vulnerable, splits, task.recipe)
  config = {"dataset": f"data/{name}", "model": task.name, "seed": seed}
  config |= {"eps": task.budget.eps, "norm": "linf"}
  on = (test, task.budget)
  frozen = evaluation.freeze(vulnerable, *on) if task.is_attacked else None

  def row(label: str, model: models.Classifier, **counts: float) -> Run:
    if not frozen:
      clean = np.mean(evaluation.predict(model, test) == test.labels)
      return keep.row(config, label, {_runs.CLEAN: clean} | counts, {})
    values = keep.values(
      evaluation.evaluate(model, *on, suite=evaluation.quick(), transfer_set=frozen)
    )
    values["Under camera"] = camera_hardeners.score(model, test.first(1000))["mean"]
    return keep.row(config, label, values | counts, {})

  hardener = repair.corpus(task.budget, ramp=0.1)

  def harden(split: data.Split, epochs: int) -> models.Classifier:
    recipe = dataclasses.replace(task.hardening, epochs=epochs)
    inputs = (split, split[:0], task.budget, hardener, recipe)
    return repair.harden(resistant, *inputs).classifier

  yield row("resistant", resistant)
  harden(train[: len(train) // 8], 1)  # It compiles.
  hardened, seconds = timed(harden, train, task.hardening.epochs)
  yield row("harden", hardened, Seconds=seconds)
  for label, method in repairs(task, vulnerable, resistant, splits):
    (model, counts), spent = timed(method, seconds)
    yield row(label, model, Seconds=spent, **counts)


def main() -> None:
  tasks = {"fashion_mnist": fashion_mnist, "pacs": pacs}
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("dataset", choices=tasks)
  parser.add_argument("seed", type=int)
  arguments = parser.parse_args()
  kernels.use_all_cores()
  for run in measure(arguments.dataset, tasks[arguments.dataset](arguments.seed)):
    keep.add(STUDY, [run])


if __name__ == "__main__":
  main()
