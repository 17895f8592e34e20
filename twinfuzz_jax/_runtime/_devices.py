"""The one place that decides precision, sizes and determinism for each kind of device.

The CPU's values were measured. The accelerators' are estimates: none has been run.
"""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax

from twinfuzz_jax._runtime import _jax_internals

BFLOAT16 = "BF16_BF16_F32"  # A precision: factors in 16 bits, sums in 32.

_MAX_CPU_DEVICES = 32
_MAX_CHUNK, _MIN_BUCKET = 4096, 8
_MAX_PARENTS = 2048
_FEW_STEPS, _MAX_STEPS_PER_CALL = 6, 32
_MAX_PIXELS_PER_CALL = 2e7

_A_MONTH = 30 * 24 * 3600  # Seconds.
_PATIENT_COLLECTIVES = {
  "xla_cpu_collective_call_warn_stuck_timeout_seconds": _A_MONTH,
  "xla_cpu_collective_call_terminate_timeout_seconds": _A_MONTH,
}
_DETERMINISTIC_GPU = {
  "xla_gpu_exclude_nondeterministic_ops": "true",  # No sums by atomic additions.
  "xla_gpu_autotune_level": 0,  # No choice of kernel by timing.
}


class AttackWork(NamedTuple):
  """The multiply-adds that scoring a model may take by default, on each device."""

  per_pass: float  # For one pass over all the attacked images.
  total: float  # For all passes of all attacks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
  """How to work on one kind of device.

  Attributes:
    kind: "cpu", "gpu" or "tpu".
    multiply_adds_per_call: The size of one call to a device, counted in forward
      passes. It makes a step of fuzzing last about a second.
    attack_multiply_adds: What `evaluation.default_attack_size` may spend.
    long_attack_chunk: The largest chunk for an attack that stops once its whole chunk
      is broken. A small one stops sooner; an accelerator needs a large one to be busy.
    deals_rows: Share few rows evenly among all devices. A CPU instead fills one chunk
      after another, since it skips the empty ones.
    gradient_precision: Of a search's gradient; None keeps the precision in force.
    judging_precision: Of every pass that decides a prediction or a score.
    block_options: XLA's options for the programs that attack and classify images.
    min_training_rows: Per device. Below this, summing gradients across devices costs
      more than it saves.
    min_batch_norm_rows: The same for a model with BatchNorm, whose rows cost more.
  """

  kind: str
  multiply_adds_per_call: float
  attack_multiply_adds: AttackWork
  long_attack_chunk: int
  deals_rows: bool
  gradient_precision: str | None
  judging_precision: str = "highest"
  block_options: dict[str, str] | None = None
  min_training_rows: int = 16
  min_batch_norm_rows: int = 8

  @property
  def deterministic(self) -> bool:
    """Whether the same program on the same devices always gives the same bits."""
    return self.kind != "gpu" or gpu_is_deterministic()

  def search_precision(self, bfloat16: bool) -> str | None:
    """The matmul precision of a gradient that only guides a search."""
    if bfloat16:
      return BFLOAT16
    return self.gradient_precision or _jax_internals.matmul_precision()

  def fuzzing_batch(self, multiply_adds: int) -> int:
    """The most parents in a fuzzing step, for a model of this cost per image."""
    each = min(self.multiply_adds_per_call / max(multiply_adds, 1), _MAX_PARENTS)
    # CPU devices are cores, and a run's cases should not depend on how many there are.
    devices = 1 if self.kind == "cpu" else jax.device_count()
    return max(int(each * devices), 1)

  def attacked_images(self, multiply_adds: int, passes: int) -> float:
    """How many images a score can afford, if its attacks take so many passes each."""
    work = self.attack_multiply_adds
    each = min(work.per_pass, work.total / max(passes, 1)) / max(multiply_adds, 1)
    return each * jax.device_count()

  def steps_per_call(self, multiply_adds: int, pixels: int) -> int:
    """How many training steps one call takes, given the cost and size of a batch."""
    by_work = self.multiply_adds_per_call / max(multiply_adds, 1)
    # Each call gets fresh scratch memory, whose first use takes a quarter of a step's
    # time. So a few steps share it, even if the call then lasts longer.
    by_work = max(by_work, min(_FEW_STEPS * by_work, _FEW_STEPS))
    by_size = _MAX_PIXELS_PER_CALL / pixels
    return max(int(min(by_work, by_size, _MAX_STEPS_PER_CALL)), 1)

  def chunk_size(self, floats: int) -> int:
    """How many images a device takes at once, if each has so many activations."""
    if memory := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
      # A second derivative holds the activations about ten times over, at four bytes
      # each. Half of the memory is left free.
      room = memory / (4 * 10 * 2)
    else:
      # The activations should stay in the cache. But each chunk reads all the weights,
      # so a deep model takes eight images if that needs little memory.
      room = min(max(5 * 2**18, 8 * floats), 5 * 2**23)
    return 2 ** int(math.log2(min(max(room / floats, 1), _MAX_CHUNK)))

  def block_shape(self, count: int, chunk_size: int) -> tuple[int, int]:
    """For `count` rows, the chunks on each device in one call, and the rows in each.

    Where rows are dealt, a short job gets smaller chunks. Their size is a power of
    two, so that few programs are compiled.
    """
    share = -(-count // jax.device_count())
    if not self.deals_rows or share > chunk_size:
      return 4, chunk_size
    return 1, min(max(1 << (share - 1).bit_length(), _MIN_BUCKET), chunk_size)


_CPU = Policy(
  kind="cpu",
  multiply_adds_per_call=2e9,
  attack_multiply_adds=AttackWork(2e10, 5e12),
  long_attack_chunk=32,
  deals_rows=False,
  gradient_precision=None,
  # By default XLA also hands sums to its YNNPACK library, with the work around them.
  # That suits BatchNorm in training, but adds half to the time of a LayerNorm model.
  block_options={
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,"
    "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
  },
)
_GPU = Policy(
  kind="gpu",
  multiply_adds_per_call=2e11,
  attack_multiply_adds=AttackWork(2e12, 1e15),
  long_attack_chunk=_MAX_CHUNK,
  deals_rows=True,
  gradient_precision="high",  # TF32 on a GPU, and three bfloat16 passes on a TPU.
)
POLICIES = {"cpu": _CPU, "gpu": _GPU, "tpu": dataclasses.replace(_GPU, kind="tpu")}


def policy() -> Policy:
  """The policy for JAX's default devices. An unknown accelerator counts as a GPU."""
  return POLICIES.get(jax.default_backend(), _GPU)


def gpu_is_deterministic() -> bool:
  """Whether `XLA_FLAGS` rules out the GPU kernels whose results vary."""
  flag = r"--xla_gpu_(exclude_non)?deterministic_ops(=true|=1)?(\s|$)"
  return bool(re.search(flag, os.environ.get("XLA_FLAGS", ""), re.IGNORECASE))


def _add_xla_flags(values: Mapping[str, object]) -> None:
  """Adds to `XLA_FLAGS` those that the user has not set."""
  flags = os.environ.get("XLA_FLAGS", "")
  added = [f"--{name}={value}" for name, value in values.items() if name not in flags]
  os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()


def use_all_cores() -> None:
  """Makes one JAX CPU device per core, so that batches are shared among them.

  It also lets the devices wait for a slow one, on a busy or suspended machine, where
  XLA would abort the process after 40 seconds. If the environment has
  `TWINFUZZ_DETERMINISTIC=1`, it sets XLA's flags for equal bits on a GPU.

  Call it before any other JAX work; afterwards it does nothing. A device count that
  is set already stays. The command line calls it itself.
  """
  _add_xla_flags(_PATIENT_COLLECTIVES)
  if os.environ.get("TWINFUZZ_DETERMINISTIC", "0") not in ("", "0"):
    _add_xla_flags(_DETERMINISTIC_GPU)
  configured = jax.config.jax_num_cpu_devices != -1  # type: ignore[attr-defined]
  if configured or "host_platform_device_count" in os.environ["XLA_FLAGS"]:
    return
  affinity = getattr(os, "sched_getaffinity", None)
  cores = len(affinity(0)) if affinity else os.cpu_count() or 1
  with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", min(cores, _MAX_CPU_DEVICES))
