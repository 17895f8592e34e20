"""The one training loop, which classifiers, hardening and the CycleGAN all use."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax

from twinfuzz_jax._runtime import _chunks, _progress

State = TypeVar("State")
Inputs = TypeVar("Inputs")


class Report(NamedTuple):
  """All that returns to the host from a call of one or more steps: three scalars."""

  done: jax.Array  # The steps since training began.
  loss: jax.Array  # The mean over the call's steps.
  finite: jax.Array  # False if training has diverged.


def run(
  step: Callable[[State, Inputs], tuple[State, Report]],
  state: State,
  inputs: Iterator[Inputs],
  devices: jax.sharding.Mesh,
  *,
  description: str,
  loss_name: str,
  done: int,
  total: int,
  diverged: Callable[[int], Exception],
) -> Iterator[State]:
  """Yields the state after each call of `step`. It stays on the devices throughout.

  Args:
    step: Returns a state that is replicated on `devices`, as the one it is given is.
    state: A pytree of arrays to start from.
    inputs: One for each call. The next is prepared while the devices work.
    devices: Those that `step` runs on.
    description: Of the progress bar.
    loss_name: Of the loss, on the bar and in its curve.
    done: The steps behind `state`.
    total: The steps at the end.
    diverged: Makes the error to raise, from the number of good steps.
  """
  state = _chunks.put(state, devices)
  with _progress.bar(description, total, "steps") as bar:
    bar.update(done)
    upcoming = next(inputs, None)
    while upcoming is not None:
      state, report = step(state, upcoming)
      upcoming = next(inputs, None)
      report = jax.device_get(report)
      if not report.finite:
        raise diverged(done)
      label = loss_name.replace("_", " ")
      bar.set_postfix_str(f"{label} {report.loss:.3f}", refresh=False)
      bar.update(int(report.done) - done)
      done = int(report.done)
      _progress.record(done, **{loss_name: float(report.loss)})
      yield state
