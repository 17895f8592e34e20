"""RobOT's outer loop: fuzz the latest model, select, retrain, until it is enough."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from twinfuzz_jax import (
  _errors,
  data,
  evaluation,
  fuzzing,
  models,
  selection,
  threats,
  training,
)
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.repair import _retrain

_SCORES = ("clean", "transfer", "white_box")


@dataclasses.dataclass(frozen=True, eq=False)
class Rounds:
  """What `rounds` returns.

  Attributes:
    classifier: The last round's model.
    scores: "clean", "transfer" (under the worst attack) and "white_box" accuracy on the
      validation images: at the start, then after each round.
    cases: Those that each round chose.
    met: The last scores reach every floor.
  """

  classifier: models.Classifier
  scores: list[dict[str, float]]
  cases: list[data.Split]
  met: bool


def seed_of_round(seed: int, number: int) -> int:
  """Hashed, so that no round repeats the random numbers of a run with another seed."""
  if number == 1:
    return seed
  return int(np.random.SeedSequence([seed, number]).generate_state(1)[0] >> 1)


def validate(
  classifier: models.Classifier,
  source: models.Classifier,
  validation: data.Split,
  budget: threats.Threat,
  *,
  suite: evaluation.Suite | None,
  attack_size: int | None,
  seed: int,
  chunk_size: int | None,
) -> dict[str, float]:
  """A round's three scores. The transfer set is frozen on `source`."""
  sizes = {"attack_size": attack_size, "seed": seed, "chunk_size": chunk_size}
  frozen = evaluation.freeze(source, validation, budget, suite=suite, **sizes)  # type: ignore[arg-type]
  scores = evaluation.evaluate(
    classifier,
    validation,
    budget,
    transfer_set=frozen,
    suite=suite,
    **sizes,  # type: ignore[arg-type]
  )
  transfer = min(accuracy.value for accuracy in (scores.transfer or {}).values())
  values = (scores.clean.value, transfer, scores.white_box.value)
  line = "  %.1f%% clean, %.1f%% transfer, %.1f%% white-box on validation"
  _progress.log.info(line, *(100 * value for value in values))
  return dict(zip(_SCORES, values, strict=True))


def meets(scores: Mapping[str, float], floors: Mapping[str, float]) -> bool:
  """Whether there are floors, and the scores reach them all."""
  return bool(floors) and all(scores[name] >= floor for name, floor in floors.items())


def selected_count(size: int | float | None, found: int) -> int:
  """How many of the cases to keep: a count, a fraction, or with None all."""
  if size is None:
    return found
  return round(size * found) if isinstance(size, float) else size


def rounds(
  fuzzer: fuzzing.Fuzzer,
  classifier: models.Classifier,
  splits: data.Split | Sequence[data.Split],
  validation: data.Split,
  budget: threats.Threat,
  *,
  count: int = 5,
  floors: Mapping[str, float] | None = None,
  select: Callable[[selection.Pool], selection.Ranking] = selection.random,
  select_size: int | float | None = None,
  vulnerable: models.Classifier | None = None,
  options: fuzzing.Options | None = None,
  recipe: training.Recipe | None = None,
  suite: evaluation.Suite | None = None,
  attack_size: int | None = None,
) -> Rounds:
  """Fuzzes the latest model and retrains it on all cases chosen so far, in rounds.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.

  Args:
    fuzzer: What finds the cases. It is prepared once, on `classifier`.
    classifier: The model to start from.
    splits: What it was trained on, as in `retrain`. The first is fuzzed.
    validation: Labelled images that it is never trained on.
    budget: The threat.
    count: The most rounds.
    floors: It stops once these hold, by the names in `Rounds.scores`.
    select: Ranks a round's cases, such as `selection.be_st`.
    select_size: How many of them to keep: a count, or a fraction. By default all.
    vulnerable: The weaker twin. Transfer sets are frozen on it, else on `classifier`.
    options: Of each round's fuzzing.
    recipe: Of each round's retraining.
    suite: The attacks behind the scores.
    attack_size: How many validation images to attack.

  Example:
    >>> inputs = (fuzzers.none(), model, split[:24], split[24:], budget)
    >>> suite = evaluation.Suite([attacks.fgsm()], [attacks.fgsm()])
    >>> made = repair.rounds(*inputs, floors={"clean": 0.0}, suite=suite)
    >>> len(made.cases), made.met
    (1, True)
  """
  _errors.check_number("`count=`", count, 1, whole=True)
  floors, options = floors or {}, options or fuzzing.Options()
  if unknown := floors.keys() - set(_SCORES):
    raise _errors.unknown("floor", min(unknown), _SCORES)
  if not validation:
    raise _errors.InputError("Rounds are judged on `validation=`, which is empty.")
  splits = [splits] if isinstance(splits, data.Split) else list(splits)
  train, source, seed = splits[0], vulnerable or classifier, options.seed
  prepared = fuzzer.prepare(classifier, train, seed) if fuzzer.prepare else None

  def score(model: models.Classifier) -> dict[str, float]:
    return validate(
      model,
      source,
      validation,
      budget,
      suite=suite,
      attack_size=attack_size,
      seed=seed,
      chunk_size=options.chunk_size,
    )

  scores, chosen = [score(classifier)], []
  for number in range(1, count + 1):
    seeded = dataclasses.replace(options, seed=seed_of_round(seed, number))
    found = fuzzing.fuzz(
      fuzzer,
      classifier,
      train,
      budget,
      seeded,
      vulnerable=vulnerable,
      prepared=prepared,
    ).cases
    cases = data.from_arrays(found.images, found.labels)
    if cases and select_size is not None:
      pool = selection.Pool(
        cases,
        classifier,
        train=train,
        origins=train.at_stored(found.origins),
        budget=budget,
        seed=seed,
        chunk_size=options.chunk_size,
      )
      cases = cases[select(pool).order[: selected_count(select_size, len(cases))]]
    chosen.append(cases)
    classifier = _retrain.retrain(classifier, [*splits, *chosen], None, recipe)
    scores.append(score(classifier))
    if meets(scores[-1], floors):
      break
  return Rounds(classifier, scores, chosen, meets(scores[-1], floors))
