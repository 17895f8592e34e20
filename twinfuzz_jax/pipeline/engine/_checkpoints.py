"""Decides when a stage's loops are saved: now and then, and on a signal to stop."""

import contextlib
import pathlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from twinfuzz_jax import store
from twinfuzz_jax._runtime import _progress, _resume

T = TypeVar("T")

_EVERY_SECONDS = 10.0
_WORK_PER_SAVE = 25  # A save waits until the loop's time is so many times all saving's.
_FIRST_COST = 0.1  # Seconds; a guess.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
  """A signal ended the command."""

  def __init__(self, number: int) -> None:
    super().__init__()
    self.number = number


def _flat(state: Any) -> dict[str, Any]:
  leaves = jax.tree.leaves_with_path(state)
  return {jax.tree_util.keystr(p, simple=True, separator="/"): a for p, a in leaves}


class _Slot(_resume.Slot):
  def __init__(self, owner: "Checkpointer", folder: pathlib.Path) -> None:
    self._owner, self._folder = owner, folder
    self._began = self._since = time.monotonic()
    self._spent, self._cost = 0.0, _FIRST_COST  # On all saves, and on the last.

  def restore(self, first: T) -> T:
    # Only what an earlier run left, which every process sees alike.
    if self._folder not in self._owner.inherited:
      return first
    self._owner.inherited.remove(self._folder)
    if not (saved := store.read_checkpoint(self._folder)):
      return first
    _progress.log.info("  resuming from a checkpoint")
    # An array that an earlier release did not save starts afresh.
    leaves = (saved.get(name, leaf) for name, leaf in _flat(first).items())
    return jax.tree.unflatten(jax.tree.structure(first), leaves)

  def offer(self, state: Any, *, milestone: bool = False) -> None:
    now, stop = time.monotonic(), self._owner.signalled
    due = milestone or now - self._since >= _EVERY_SECONDS
    affordable = now - self._began >= _WORK_PER_SAVE * (self._spent + self._cost)
    if (stop or (due and affordable)) and jax.process_index() == 0:
      leaves = _flat(state() if callable(state) else state)
      arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
      self._cost = time.monotonic() - now + store.write_checkpoint(self._folder, arrays)
      self._since = time.monotonic()
      self._spent += self._since - now
    if stop:
      raise Stopped(stop)


class Checkpointer:
  """Saves the state of one stage's loops in `folder`."""

  def __init__(self, folder: pathlib.Path) -> None:
    self._folder, self.inherited = folder, set(folder.glob("*"))
    self.signalled = 0

  @contextlib.contextmanager
  def __call__(self, name: str, former: str) -> Iterator[_resume.Slot]:
    folder = self._folder / (
      former if self._folder / former in self.inherited else name
    )
    # A step may change its state in place, so a signal waits for the next offer.
    with _on_signal(self._defer):
      yield _Slot(self, folder)
    if self.signalled:
      raise Stopped(self.signalled)

  def _defer(self, number: int, _: object) -> None:
    if self.signalled:
      raise Stopped(number)
    self.signalled = number


def stopping_on_signals() -> contextlib.AbstractContextManager[None]:
  """Turns Ctrl-C and SIGTERM into `Stopped`."""

  def stop(number: int, _: object) -> None:
    raise Stopped(number)

  return _on_signal(stop)


@contextlib.contextmanager
def _on_signal(handler: Callable[[int, object], None]) -> Iterator[None]:
  numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
  before = {number: signal.signal(number, handler) for number in numbers}
  try:
    yield
  finally:
    for number, old in before.items():
      signal.signal(number, old)
