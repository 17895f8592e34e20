"""One command on several processes. All compute alike, and the first one writes."""

import contextlib
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.experimental import multihost_utils

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _processes

_PLACE = ("coordinator", "num_processes", "process_id")


def join_processes(given: Mapping[str, Any]) -> None:
  """Connects to any other processes. Call it before JAX does any work."""
  address, count, index = place = [given.get(name) for name in _PLACE]
  detect = given.get("detect_cluster")
  if place == [None] * 3 and not detect:
    return
  if not detect and (None in place or index >= count):  # type: ignore[operator]
    raise _errors.InputError(
      "Give every process --coordinator=HOST:PORT, --num_processes and its own "
      "--process_id, from 0; or --detect_cluster."
    )
  if "workdir" not in given:
    raise _errors.InputError("Several processes need a --workdir that all can read.")
  _processes.join(address, count, index, bool(detect))


@contextlib.contextmanager
def own_folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
  """The work directory; for any process but the first, a copy to throw away."""
  with contextlib.ExitStack() as stack:
    if jax.process_index():
      copy = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
      path = shutil.copytree(path, copy) if path.is_dir() else copy
    if jax.process_count() > 1:
      multihost_utils.sync_global_devices("copied")
    yield path
