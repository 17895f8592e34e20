"""Lets a long loop offer its whole state, to whoever keeps it.

The library saves nothing. The pipeline installs a keeper around each stage, so every
loop in that stage resumes, also inside a plug-in or a fuzzer's `prepare`.
"""

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


class Slot:
  """One loop's place for its state, a pytree of arrays. This one keeps nothing."""

  def restore(self, first: T) -> T:
    """The last state that was saved, with the structure of `first`; else `first`."""
    return first

  def offer(self, state: Any, *, milestone: bool = False) -> None:
    """Called between steps. It may save the state, and may raise to end the run.

    A state that is costly to gather is offered as a function, called only if needed.
    """


# Takes a loop's name, and the name that release 0.1 gave it.
Keeper = Callable[[str, str], contextlib.AbstractContextManager[Slot]]

_keeper: contextvars.ContextVar[Keeper | None] = contextvars.ContextVar(
  "keeper", default=None
)


@contextlib.contextmanager
def kept_by(keeper: Keeper | None) -> Iterator[None]:
  token = _keeper.set(keeper)
  try:
    yield
  finally:
    _keeper.reset(token)


@contextlib.contextmanager
def loop(*identity: Any, inputs: Callable[[], Any] = tuple) -> Iterator[Slot]:
  """The slot of the loop that these values tell from the stage's other loops.

  Args:
    *identity: Arrays, numbers and text. They alone name a checkpoint of release 0.1.
    inputs: Returns all else that the loop's result depends on.
  """
  if (keeper := _keeper.get()) is None:
    yield Slot()
    return
  digest = hashlib.sha256()

  def name_after(values: Any) -> str:
    for leaf in jax.tree.leaves(values):
      digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]

  former, name = name_after(identity), name_after(inputs())
  # A loop inside this one is a part of its step.
  with keeper(name, former) as slot, kept_by(None):
    yield slot
