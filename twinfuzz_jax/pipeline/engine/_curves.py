"""Writes a stage's curves for TensorBoard."""

import contextlib
import pathlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from twinfuzz_jax import _plugins
from twinfuzz_jax._runtime import _progress

FOLDER = "tensorboard"
_FLUSH_SECONDS = 5.0


def library() -> Any:
  return _plugins.optional("tensorboard.summary", "--tensorboard", "tensorboard")


@contextlib.contextmanager
def written_to(folder: pathlib.Path) -> Iterator[None]:
  """A stage that records nothing leaves no folder."""
  writer, flushed = None, 0.0

  def record(step: int, values: Mapping[str, float]) -> None:
    nonlocal writer, flushed
    if writer is None:
      writer = stack.enter_context(contextlib.closing(library().Writer(str(folder))))
    for name, value in values.items():
      writer.add_scalar(name, float(value), step)
    if time.monotonic() - flushed > _FLUSH_SECONDS:
      writer.flush()
      flushed = time.monotonic()

  with contextlib.ExitStack() as stack:
    stack.callback(_progress.recorder.reset, _progress.recorder.set(record))
    yield
