"""TwinFuzz: dual-model fuzzing for robustness generalisation (Dai et al., 2026)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, _plugins, attacks, fuzzing, kernels, threats
from twinfuzz_jax.fuzzers import _shared
from twinfuzz_jax.fuzzing import Observation

Quality = Callable[[jax.Array, jax.Array], jax.Array]  # (image, origin) -> []

_AGREEMENT = fuzzing.Filter(
  "agreement",
  lambda observation: (
    observation.logits.argmax() == observation.vulnerable_logits.argmax()
  ),
  remedy="Lower `eps=`, start from clean images with `seed_attack=[]`, or turn the "
  "filter off with the fuzzer's `agreement=False`.",
)


def twinfuzz(
  *,
  objective: fuzzing.Objective | str | None = None,
  beta: float = 10.0,
  fol_weight: float = 1.0,
  lib: bool = True,
  agreement: bool = True,
  quality: Quality | str | None = "ssim",
  min_quality: float | None = None,
  drop: float = 0.25,
  exponents: tuple[float, float, float] = (1.0, 1.0, 1.0),
  energy: int = 2,
  step_size: float | None = None,
  step_rule: str = "steepest",
  record: str = "monitor",
  bounded: bool = True,
  random_signs: bool = False,
  fresh_seeds: bool = False,
) -> fuzzing.Fuzzer:
  """Ascends FOL and LIB on the resistant twin, and keeps what the monitor passes.

  Dai et al., "TwinFuzz: Dual-Model Fuzzing for Robustness Generalization in Deep
  Learning", 2026.

  Args:
    objective: A function of an `Observation`, or its `module:function`. It replaces
      the paper's `fol_weight * FOL + LIB`.
    beta: The weight of the entropy in LIB.
    fol_weight: The paper's lambda.
    lib: False for the NoLIB ablation.
    agreement: False for the NoAM ablation.
    quality: "ssim", a function of `(image, origin)` or its `module:function`;
      None for the NoSS ablation.
    min_quality: An absolute threshold, in place of `drop`.
    drop: The share of the first candidates that the quality threshold removes.
    exponents: SSIM's weights of luminance, contrast and structure.
    energy: The mutations in one visit.
    step_size: See `fuzzing.ascend`. By default, for "steepest", the share of the
      budget that the seed has left, but at least 0.03; for "raw", 0.1.
    step_rule: "steepest", or the authors' "raw" gradient.
    record: What makes a case: passing the "monitor", or as in the authors' code
      a "class_change" from the seed's agreed class.
    bounded: False lets mutants leave the budget's ball.
    random_signs: Scrambles the gradient's signs: the `noise` control.
    fresh_seeds: Once every seed has been visited, go on making candidates, by BIM from
      random starts. The published method only cycles through its first seeds.

  Example:
    >>> [part.name for part in fuzzers.twinfuzz(agreement=False).case_filters]
    ['ssim']
  """

  def information(observation: Observation) -> jax.Array:
    return kernels.lib(observation.logits, observation.target, beta)  # Eq. 4

  def paper_objective(observation: Observation) -> jax.Array:
    sensitivity = fol_weight * observation.fol if fol_weight else 0.0  # Eq. 5
    return sensitivity + (information(observation) if lib else 0.0)  # type: ignore[return-value]

  if isinstance(objective, str):
    objective = _plugins.Registry[jax.Array]("objective", object, {}).find(objective)

  # The defect monitor: agreement mining, then task-driven seed selection.
  monitor = [_AGREEMENT] if agreement else []
  if quality is not None:
    monitor.append(_selection(quality, min_quality, drop, exponents))
  rules = {"monitor": monitor, "class_change": [_shared.CLASS_CHANGE]}
  if record not in rules:
    raise _errors.unknown("rule for recording", record, rules)

  default_size = 0.1 if step_rule == "raw" else _room_left

  return fuzzing.Fuzzer(
    name="noise" if random_signs else "twinfuzz",
    needs_twin=True,
    seed_attack=("bim",),
    seed_filters=monitor,
    mutator=fuzzing.ascend(
      paper_objective if objective is None else objective,  # Eq. 6
      steps=energy,
      step_size=default_size if step_size is None else step_size,
      rule=step_rule,
      transform=_scramble if random_signs else None,
    ),
    case_filters=rules[record],
    queue_filters=monitor,
    feedback=fuzzing.best_of_lineage(lambda observation: observation.fol),
    scores={"fol": lambda observation: observation.fol, "lib": information},
    # Well-trained twins agree on too few candidates to fill a step.
    scheduler=fuzzing.Scheduler(repeats=True),
    bounded=bounded,
    fresh_attack=attacks.pgd(steps=10, step_size=0.25) if fresh_seeds else None,
  )


def _room_left(seed: Observation) -> jax.Array:
  """The share of the limit that the seed has not used.

  A clean seed needs long steps, and an attacked one is near a boundary already.
  """
  if threats.is_ball(threat := seed.budget):
    return jnp.fmax(1 - seed.distance / threat.eps, 0.03)
  edge = threats.at_edge(threat, jax.random.key(0), seed.origin)
  used, most = (
    threats.strength(threat, seed.origin, p) for p in (seed.parameters, edge)
  )
  return jnp.fmax(1 - used / most, 0.03)


def _scramble(move: threats.Parameters, key: jax.Array) -> threats.Parameters:
  leaves, structure = jax.tree.flatten(move)
  keys = [key] if len(leaves) == 1 else jax.random.split(key, len(leaves))
  return jax.tree.unflatten(
    structure,
    [
      leaf * jax.random.rademacher(leaf_key, leaf.shape, leaf.dtype)
      for leaf, leaf_key in zip(leaves, keys, strict=True)
    ],
  )


def _selection(
  quality: Quality | str,
  minimum: float | None,
  drop: float,
  exponents: tuple[float, float, float],
) -> fuzzing.Filter:
  """The filter on an image's likeness to its origin (Eq. 7)."""
  if not isinstance(exponents, list | tuple) or len(exponents) != 3:
    raise _errors.InputError(f"exponents must be three numbers, not {exponents!r}.")
  for exponent in exponents:
    _errors.check_number("Each exponent", exponent, 0)
  if minimum is not None:
    _errors.check_number("min_quality", minimum, -1e30)

  def ssim(image: jax.Array, origin: jax.Array) -> jax.Array:
    return kernels.ssim(image, origin, exponents=exponents)

  measure = (
    quality
    if callable(quality)
    else _plugins.Registry("quality measure", object, {"ssim": ssim}).find(str(quality))
  )
  return fuzzing.Filter(
    "ssim" if quality == "ssim" else "quality",
    lambda observation: measure(observation.image, observation.origin),
    minimum=minimum or 0.0,
    drop=drop if minimum is None else None,
    remedy="Lower its threshold with the fuzzer's `min_quality=0.3`, or turn it off "
    "with the fuzzer's `quality=None`.",
  )
