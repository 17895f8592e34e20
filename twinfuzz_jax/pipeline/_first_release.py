"""The computed defaults of release 0.1, for the stages that it left unfinished.

It recorded a stage's key only at the end. A checkpoint serves only the same key, so
under today's defaults such a stage would start again.
"""

import math

import jax

from twinfuzz_jax.pipeline.engine import HARDENED, Job


def _of_fuzzing(job: Job) -> dict[str, int | None]:
  s, fuzzer = job.settings, job.methods.fuzzer
  cases = s.num_cases
  if (cases, s.max_mutations, s.max_seconds) == (None, None, None):
    cases = max(len(getattr(job.inputs.dataset, s.seed_split)) // 10, 1)
  work = 2e9 if jax.default_backend() == "cpu" else 2e11
  most = min(work / max(job.inputs.model.multiply_adds, 1), 2048)
  most /= max(fuzzer.mutator.children / 2, 1) if fuzzer.mutator else 1
  wanted = min(most, 2 * (cases or math.inf) - 1, fuzzer.scheduler.batch_size)
  return {"num_cases": cases, "batch_size": 2 ** int(math.log2(max(wanted, 16)))}


def _hardening_rate(job: Job) -> float:
  recipe, images = job.methods.hardening_recipe, len(job.inputs.stored_split("train"))
  steps = recipe.epochs * images / (recipe.batch_size or 128)
  rate = job.methods.hardener.learning_rate / math.sqrt(max(steps / 1000, 1))
  rate /= 1 if job.inputs.model.source_format == "builtin" else 4
  return float(f"{rate:.2g}")


def unfinished_defaults(job: Job) -> dict[str, float | None]:
  found: dict[str, float | None] = {}
  if job.left_by_first_release("fuzz"):
    found |= _of_fuzzing(job)
  if job.left_by_first_release(HARDENED):
    found["harden_learning_rate"] = _hardening_rate(job)
  return found
