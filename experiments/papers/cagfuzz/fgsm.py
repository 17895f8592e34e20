"""CAGFuzz's baseline: FGSM, guided by neuron coverage."""

import jax

from twinfuzz_jax import evaluation, fuzzing, kernels


def fuzzer(threshold: float = 0.1) -> fuzzing.Fuzzer:
  def loss(seen: fuzzing.Observation) -> jax.Array:
    return kernels.log_odds(seen.logits, seen.target)

  return fuzzing.Fuzzer(
    mutator=fuzzing.ascend(loss, steps=1, step_size=1.0, jitter=0),
    feedback=fuzzing.new_coverage(evaluation.Criterion("nc", threshold)),
  )
