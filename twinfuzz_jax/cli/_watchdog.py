"""Ends a command in which one device has failed and the others wait for it.

When one CPU device runs out of memory, XLA does not tell the others. They wait for it
in their next sum across devices, and the main thread waits for them.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import jax

_SECONDS = 5.0
_IDLE_SHARE = 0.02  # Of one core.


def _device_error() -> Exception | None:
  for array in jax.live_arrays():
    with contextlib.suppress(RuntimeError, ValueError):  # It was deleted meanwhile.
      for shard in array.addressable_shards:
        try:
          if shard.data.is_ready():
            shard.data.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
          if not array.is_deleted():
            return error
  return None


@contextlib.contextmanager
def watching(end: Callable[[Exception], None]) -> Iterator[None]:
  """Calls `end`, from another thread, if the process is idle after a device's error."""
  done = threading.Event()

  def watch() -> None:
    used = time.process_time()
    while not done.wait(_SECONDS):
      idle = time.process_time() - used < _IDLE_SHARE * _SECONDS
      if idle and (error := _device_error()):
        end(error)
      used = time.process_time()

  threading.Thread(target=watch, daemon=True).start()
  try:
    yield
  finally:
    done.set()
