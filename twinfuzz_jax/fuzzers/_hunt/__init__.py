"""Hunt: breaks as many distinct images as it can in the time given."""

from twinfuzz_jax import _errors, fuzzing
from twinfuzz_jax.fuzzers._hunt import _attempts, _order, _steps

_RIGHT_WHEN_CLEAN = fuzzing.Filter(
  "right_when_clean",
  lambda seed: seed.origin_prediction == seed.label,
  remedy="Check the model's clean accuracy.",
)


def hunt(*, attempts: int = 8, steps: int = 20) -> fuzzing.Fuzzer:
  """Spends passes where a fault is near, and retires an image once it is broken.

  One pass screens each image for its margin. An attempt then climbs from the clean
  image for as long as its pace promises a fault. Images that survive get further
  attempts, with other targets and random starts, until they are hopeless. After Liu et
  al., "Practical Evaluation of Adversarial Robustness via Adaptive Auto Attack", 2022.

  It works under any threat, and needs no twin. With `Options.cases_per_seed` it seeks
  that many wrong classes for each image.

  Args:
    attempts: The most for each image and wrong class.
    steps: The most in one attempt.

  Example:
    >>> cases, stats = fuzzing.fuzz(fuzzers.hunt(), model, split, budget)
    >>> stats.origins_broken == len(cases), stats.stopped_by
    (True, 'exhausted')
  """
  _errors.check_number("attempts of hunt", attempts, 1, 1000, whole=True)
  _errors.check_number("steps of hunt", steps, 1, 1000, whole=True)
  return fuzzing.Fuzzer(
    name="hunt",
    seed_filters=[_RIGHT_WHEN_CLEAN],
    mutator=fuzzing.Mutator(_steps.step, init=_attempts.blank),
    case_filters=[
      fuzzing.Filter(
        "new_class",
        _attempts.is_new_class,
        remedy="The model withstood the search. Raise `eps=`, or the threat's limit.",
      )
    ],
    feedback=_attempts.feedback(steps),
    scheduler=fuzzing.Scheduler(admit=_order.admit(attempts), patience=2**30),
  )
