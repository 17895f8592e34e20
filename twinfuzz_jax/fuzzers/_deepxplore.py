"""DeepXplore (Pei et al., 2017): drives three models to disagree."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, data, fuzzing, kernels, models
from twinfuzz_jax.fuzzers import _shared
from twinfuzz_jax.fuzzing import Observation

_PEERS = ("first_peer", "second_peer")


def _patch(
  shape: tuple[int, ...], side: int, corner: Sequence[int] | jax.Array = (0, 0)
) -> jax.Array:
  rows, cols = (jnp.arange(n) - at for n, at in zip(shape[:2], corner, strict=True))
  return ((rows >= 0) & (rows < side))[:, None, None] & ((cols >= 0) & (cols < side))[
    :, None
  ]


def light(move: jax.Array, _: jax.Array) -> jax.Array:
  return jnp.full_like(move, jnp.sign(move.mean()))


def occlusion(move: jax.Array, _: jax.Array) -> jax.Array:
  return move * _patch(move.shape, 10)


def blackout(move: jax.Array, key: jax.Array) -> jax.Array:
  side = 6 if max(move.shape[:2]) <= 64 else 10
  corner = jax.random.randint(key, (2,), 0, np.array(move.shape[:2]) - side + 1)
  patch = jnp.broadcast_to(_patch(move.shape, side, corner), move.shape)
  return -1.0 * patch * ((move * patch).sum() < 0)


_CONSTRAINTS = {f.__name__: f for f in (light, occlusion, blackout)} | {
  "none": lambda move, _: move
}


def _views(observation: Observation) -> list[Observation]:
  """The image as the subject sees it, and as each peer does."""
  return [
    observation,
    *(observation.under(observation.prepared[name]) for name in _PEERS),
  ]


def _disagree(observation: Observation) -> jax.Array:
  classes = jnp.stack([view.logits.argmax() for view in _views(observation)])
  return (classes != classes[0]).any()


def deepxplore(
  *,
  peers: Sequence[str | models.Classifier] = ("lenet1", "lenet4"),
  peer_epochs: int = 5,
  constraint: str = "none",
  difference_weight: float = 1.0,
  neuron_weight: float = 0.1,
  step_size: float = 10 / 255,
  steps: int = 50,
  threshold: float = 0.0,
  bounded: bool = True,
) -> fuzzing.Fuzzer:
  """Lowers the subject's logit and raises its peers', until they part.

  Pei et al., "DeepXplore: Automated Whitebox Testing of Deep Learning Systems", 2017.

  Args:
    peers: Two other models: architectures to train, or trained ones, or their paths.
    peer_epochs: For those that are trained.
    constraint: The paper's "light", "occlusion" or "blackout"; or "none" but the ball.
    difference_weight: The paper's lambda 1, on the subject's logit.
    neuron_weight: Its lambda 2, on one uncovered neuron of each model.
    step_size: Times the constrained gradient over its root mean square.
    steps: The most for one seed.
    threshold: Of neuron coverage.
    bounded: False lets mutants leave the budget's ball.

  Example:
    >>> sorted(fuzzers.deepxplore(peers=[model, model], constraint="light").given)
    ['first_peer', 'second_peer']
  """
  if constraint not in _CONSTRAINTS:
    raise _errors.unknown("constraint", constraint, _CONSTRAINTS)
  if not isinstance(peers, list | tuple) or len(peers) != 2:
    raise _errors.InputError(f"peers must be a list of two models, not {peers!r}.")
  named: dict[str, Any] = dict(zip(_PEERS, peers, strict=True))
  given = {
    k: _shared.open_model(p) for k, p in named.items() if p not in models.ARCHITECTURES
  }

  def prepare(
    subject: models.Classifier, split: data.Split, seed: int
  ) -> dict[str, models.Classifier]:
    return {
      name: _shared.train_helper(named[name], subject, split, peer_epochs, seed + i)
      for i, name in enumerate(_PEERS, start=1)
      if name not in given
    }

  def check(subject: models.Classifier) -> None:
    for model in (subject, *given.values()):
      _shared.neuron_count(model)
      model.check_shape(subject.input_shape)
      if model.num_classes != subject.num_classes:
        raise _errors.InputError("DeepXplore's peers must have the subject's classes.")

  def objective(observation: Observation) -> jax.Array:
    views, chosen = _views(observation), observation.entry_state[1]
    own, *others = (view.logits[observation.target] for view in views)
    neurons = sum(view.neurons()[chosen[i]] for i, view in enumerate(views))
    return sum(others) - difference_weight * own + neuron_weight * neurons

  def step(parent: Observation, key: jax.Array) -> Observation:
    (count, chosen), (key, *keys) = parent.entry_state, jax.random.split(key, 4)
    uncovered = [
      (jax.random.uniform(k, covered.shape) + ~covered).argmax()
      for k, covered in zip(keys, parent.run_state, strict=True)
    ]
    chosen = jnp.where(count == 0, jnp.stack(uncovered), chosen)
    parent = parent.replace(entry_state=(count + 1, chosen))
    move = _CONSTRAINTS[constraint](fuzzing.direction(objective, parent, "rms"), key)
    # A seed that they disagree on already is recorded as it stands.
    size = jnp.where(_disagree(parent), 0, step_size)
    return parent.replace(
      image=kernels.mutate(parent.image, move, size, parent.origin, None)
    )

  def measure(child: Observation) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    active = [view.neurons("layer") > threshold for view in _views(child)]
    # Blackout draws a new patch; any other constraint would stay where it is.
    stuck = (child.image == child.visit_state).all() & (constraint != "blackout")
    return _disagree(child), ~stuck & (child.entry_state[0] < steps), active

  def merge(c: fuzzing.Children) -> fuzzing.Merged:
    found, goes_on, active = c.measures
    counts = (found & c.real)[..., None]
    covered = [
      old | (new & counts).any((0, 1))
      for old, new in zip(c.run_state, active, strict=True)
    ]
    return fuzzing.Merged(~found & goes_on, None, covered)

  def init_run(
    model: models.Classifier, prepared: Mapping[str, models.Classifier]
  ) -> list[np.ndarray]:
    every = (model, *(prepared[name] for name in _PEERS))
    return [np.zeros(_shared.neuron_count(m), bool) for m in every]

  remedy = "Raise `eps=`, or use the fuzzer's `bounded=False`."
  return fuzzing.Fuzzer(
    name="deepxplore",
    needs_ball=True,
    prepare=prepare,
    given=given,
    check=check,
    mutator=fuzzing.Mutator(
      step,
      init=lambda _: (jnp.int32(0), jnp.zeros(3, jnp.int32)),
      begin=lambda parent, _: parent.image,
      may_rest=True,
    ),
    case_filters=[fuzzing.Filter("disagreement", _disagree, remedy=remedy)],
    feedback=fuzzing.Feedback(measure, merge, init_run=init_run),
    # A seed takes many steps, so a small batch gives its first cases sooner.
    scheduler=fuzzing.Scheduler(batch_size=256),
    bounded=bounded,
  )
