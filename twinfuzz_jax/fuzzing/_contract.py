"""What every fuzzer must do, as a check that anyone can run on their own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import data, evaluation, kernels, models, threats, training
from twinfuzz_jax.fuzzing import _cases, _options, _parts, _threat_check
from twinfuzz_jax.fuzzing._engine import _loop

_SEEDS, _BATCH, _STEPS = 96, 32, 6
_LOWERED = "jaxpr_to_mlir_module_duration"


def _require(holds: object, message: str) -> None:
  if not holds:
    raise AssertionError(message)


def _run(campaign: _loop.Campaign, steps: int) -> list[_cases.Cases]:
  return [cases for _, cases in zip(range(steps + 1), campaign, strict=False)]


def _check_parameters(
  threat: threats.Threat, origins: np.ndarray, cases: _cases.Cases
) -> None:
  """The stored parameters lie within the limit, and make each find again."""
  example = threats.identity(threat, jax.random.key(0), jnp.asarray(origins[0]))
  leaves = [cases.scores[name] for name in _cases.parameter_columns(example)]
  stored = jax.tree.unflatten(jax.tree.structure(example), leaves)

  def replay(
    origin: jax.Array, parameters: threats.Parameters
  ) -> tuple[jax.Array, ...]:
    inside, image = threats.enforce(threat, origin, parameters, parameters)
    return image, threat.severity(origin, inside)

  images, severities = jax.jit(jax.vmap(replay))(jnp.asarray(origins), stored)
  within = np.allclose(severities, cases.scores["severity"], 1e-4, 1e-5)
  _require(within, "A find is past the threat's limit.")
  _require(np.allclose(images, cases.images, atol=1e-4), "Wrong parameters.")


def _check_finds(
  fuzzer: _parts.Fuzzer,
  subject: models.Classifier,
  split: data.Split,
  budget: threats.Threat,
  cases: _cases.Cases,
) -> None:
  _require(len(cases), "It found no case. Check it with a larger budget.")
  replayed = evaluation.predict(subject, cases.images)
  _require((replayed == cases.predictions).all(), "Some finds do not replay.")
  _require(0 <= cases.images.min() <= cases.images.max() <= 1, "Pixels left [0, 1].")
  origins = split.at_stored(cases.origins).images
  order = {"linf": np.inf, "l2": 2}[budget.norm if threats.is_ball(budget) else "linf"]
  moved = np.linalg.norm((cases.images - origins).reshape(len(cases), -1), order, 1)
  _require(np.allclose(moved, cases.scores["distance"], atol=1e-4), "Wrong distances.")
  if not threats.is_ball(budget):
    _check_parameters(budget, origins, cases)
  elif fuzzer.bounded:
    _require(moved.max() <= budget.eps + 1e-5, "A find is past eps.")


def _alike(a: _cases.Cases, b: _cases.Cases) -> bool:
  """Nearly all cases have a match; rounding may flip a sign or a threshold."""
  close = np.zeros((len(a), len(b)), bool)
  for i, j in np.argwhere(a.origins[:, None] == b.origins):
    close[i, j] = np.mean(abs(a.images[i] - b.images[j]) < 1e-3) > 0.95
  return all(close.any(axis).sum() >= 0.9 * close.shape[1 - axis] for axis in (0, 1))


def check_contract(
  fuzzer: _parts.Fuzzer,
  subject: models.Classifier | None = None,
  split: data.Split | None = None,
  budget: threats.Threat | None = None,
  *,
  vulnerable: models.Classifier | None = None,
) -> None:
  """Raises `AssertionError` unless a fuzzer keeps the engine's promises.

  Its finds replay and stay in bounds, a seed repeats its run, padding and the chunk
  size change nothing, and its step compiles once.

  Args:
    fuzzer: The method.
    subject: A trained model; by default a LeNet-1 is trained on `split`.
    split: Labelled images; by default some of the bundled ones.
    budget: Any `Threat`; by default the usual ball for such images.
    vulnerable: The weaker twin, if the fuzzer needs one; by default the subject.
  """
  split = data.load(train_size=2000).train if split is None else split
  budget = kernels.Budget.default(split.image_shape) if budget is None else budget
  threats.check(budget, split.image_shape)
  _threat_check.check_threat(fuzzer, budget)
  if subject is None:
    classes = int(split.require_labels().max()) + 1
    fresh = models.create("lenet1", split.image_shape, classes)
    subject = training.train(
      fresh, split, training.Recipe(epochs=3, learning_rate=0.01)
    )
  prepared = fuzzer.prepare(subject, split, 0) if fuzzer.prepare else None
  vulnerable = vulnerable or (subject if fuzzer.needs_twin else None)
  options = _options.Options(
    num_cases=2**30, num_seeds=_SEEDS, batch_size=_BATCH, chunk_size=16
  )

  def campaign(**changes: Any) -> _loop.Campaign:
    changed = dataclasses.replace(options, **changes)
    inputs = (fuzzer, subject, split, budget, changed)
    return _loop.Campaign(*inputs, vulnerable=vulnerable, prepared=prepared)

  lowered: list[str] = []

  def listen(event: str, duration_secs: float, **details: Any) -> None:
    if event.endswith(_LOWERED):
      lowered.append(details["fun_name"])

  def step() -> None:
    """Shows that compilations are heard, since the real step may need none."""

  jax.monitoring.register_event_duration_secs_listener(listen)
  try:
    jax.jit(step).lower()
    _require(lowered == ["jit(step)"], "This JAX does not report its compilations.")
    lowered.clear()
    first, again = (_run(campaign(), _STEPS) for _ in range(2))
  finally:
    jax.monitoring.unregister_event_duration_listener(listen)
  for program in ("jit(step)", "jit(uneven_step)"):
    _require(lowered.count(program) <= 1, "The step compiled more than once.")
  cases, repeated = _cases.join(first), _cases.join(again).arrays()
  _check_finds(fuzzer, subject, split, budget, cases)
  same = (np.array_equal(a, repeated[name]) for name, a in cases.arrays().items())
  _require(all(same), "The same seed gave other cases.")

  padded = campaign(chunk_size=5)
  padded._devices.padded_size = 2 * _BATCH + 3
  # Rounding errors grow from step to step, so only the first finds are compared.
  until = next(i for i, found in enumerate(first) if len(found))
  ours, other = (_cases.join(s) for s in (first[: until + 1], _run(padded, until)))
  _require(_alike(ours, other), "Padding or the chunk size changed the cases.")
