"""Connects the processes of one run, and shares out each host's GPUs among them."""

import glob
import os
import socket

import jax

from twinfuzz_jax._runtime import _jax_internals

_HEARTBEAT_SECONDS = 30  # Of silence, after which a process counts as dead.


def join(
  address: str | None, count: int | None, index: int | None, detect: bool = False
) -> None:
  """Connects to the other processes. Call it before JAX does any work.

  Args:
    address: The first process's HOST:PORT.
    count: How many processes there are.
    index: This one's number, from 0.
    detect: Let JAX find whichever of those is None, and this process's GPUs.
  """
  jax.distributed.initialize(
    address,
    count,
    index,
    cluster_detection_method=None if detect else "deactivate",
    coordinator_bind_address=address,  # By default it would listen everywhere.
    heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
  )
  # Left alone, each process would claim all the GPUs that it sees. Which of them see
  # the same ones is known only now that they are connected.
  visible = os.environ.get("CUDA_VISIBLE_DEVICES")
  index, views = _jax_internals.exchange("gpus", f"{socket.gethostname()} {visible}")
  if ids := local_device_ids(index, views, _count_gpus(visible)):
    _jax_internals.set_local_device_ids(ids)


def _count_gpus(visible: str | None) -> int:
  """NVIDIA's, without starting the backend, which would claim them."""
  if visible is None:
    return len(glob.glob("/dev/nvidia[0-9]*"))
  return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])


def local_device_ids(index: int, views: list[str], gpus: int) -> list[int] | None:
  """A process's share of its `gpus`; None if there are none, or it has them alone.

  Args:
    index: The process's number.
    views: One for each process, equal for those that see the same GPUs.
    gpus: How many this process sees.
  """
  peers = [i for i, view in enumerate(views) if view == views[index]]
  if len(peers) == 1 or not gpus:
    return None
  rank = peers.index(index)
  first, end = (n * gpus // len(peers) for n in (rank, rank + 1))
  return list(range(first, max(end, first + 1)))
