"""A fuzzing run's seeds, limits and sizes."""

import dataclasses
import math
from collections.abc import Sequence

from twinfuzz_jax import _errors, attacks, models
from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.fuzzing import _parts, _schedulers

_MUTATIONS_PER_CASE = 200
# With no limit given, a run has this many steps or more, so that feedback can act.
_DEFAULT_STEPS = 5
_SMALL_RUN = 10_000  # Cases.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
  """How to fuzz. It stops at the first limit, or once it finds nothing new.

  With no limit given, `num_cases` is a tenth of the images to start from, or on a small
  model one for each, up to 10,000. `fuzzers.hunt` then runs until nothing is left.

  Attributes:
    max_mutations: By default 200 for each case wanted.
    max_seconds: As `Stats.seconds` counts them.
    seed_attack: What makes the candidates; empty for clean images; by default the
      fuzzer's own.
    num_seeds: Start from the first so many images only.
    correct_only: Leave out images that the subject gets wrong.
    batch_size: Parents per step; by default from the model.
    chunk_size: Parents per device at once; by default from the model.
    bfloat16: For the objective's gradient; children are judged in full.
  """

  num_cases: int | None = None
  max_mutations: int | None = None
  max_seconds: float | None = None
  seed_attack: Sequence[attacks.Attack | str] | None = None
  num_seeds: int | None = None
  correct_only: bool = False
  cases_per_seed: int | None = None
  batch_size: int | None = None
  chunk_size: int | None = None
  bfloat16: bool = False
  seed: int = 0

  def __post_init__(self) -> None:
    counts = ("num_cases", "max_mutations", "num_seeds", "cases_per_seed")
    for name in (*counts, "batch_size", "chunk_size", "max_seconds"):
      if (value := getattr(self, name)) is not None:
        whole = name != "max_seconds"
        _errors.check_number(name, value, int(whole), whole=whole)


def _default_batch_size(
  policy: _devices.Policy,
  fuzzer: _parts.Fuzzer,
  subject: models.Classifier,
  cases: int | None,
) -> int:
  most: float = policy.fuzzing_batch(subject.multiply_adds)
  most /= max(fuzzer.mutator.children / 2, 1) if fuzzer.mutator else 1
  if fuzzer.scheduler.batch_size != _schedulers.NO_BATCH_LIMIT:
    most = min(most, fuzzer.scheduler.batch_size)
  if cases:  # Few cases need few seeds.
    most = min(most, 2 * cases - 1)
  return 2 ** int(math.log2(max(most, 16)))


def calibration_size(
  options: Options, fuzzer: _parts.Fuzzer, subject: models.Classifier
) -> int:
  """How many images of the first batch set the thresholds that are quantiles.

  An accelerator takes no more than a CPU's default batch, so that default runs on both
  calibrate on the same images.
  """
  size = options.batch_size or 1
  if _devices.policy().kind == "cpu":
    return size
  cpu = _devices.POLICIES["cpu"]
  return min(size, _default_batch_size(cpu, fuzzer, subject, options.num_cases))


def _default_cases(subject: models.Classifier, images: int) -> int:
  batch = _devices.POLICIES["cpu"].fuzzing_batch(subject.multiply_adds)
  return max(images // 10, min(images, _DEFAULT_STEPS * batch, _SMALL_RUN), 1)


def with_defaults(
  options: Options, fuzzer: _parts.Fuzzer, subject: models.Classifier, images: int
) -> Options:
  """Fills in the limits and sizes that were left open."""
  cases = per_step = options.num_cases
  limits = (cases, options.max_mutations, options.max_seconds)
  if limits == (None, None, None) and not fuzzer.scheduler.admit:
    cases = _default_cases(subject, images)
    per_step = max(cases // (2 * _DEFAULT_STEPS), 1)
  batch_size = _default_batch_size(_devices.policy(), fuzzer, subject, per_step)
  return dataclasses.replace(
    options,
    num_cases=cases,
    max_mutations=options.max_mutations or (cases and cases * _MUTATIONS_PER_CASE),
    batch_size=options.batch_size or batch_size,
    chunk_size=options.chunk_size or subject.chunk_size,
  )
