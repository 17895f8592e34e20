"""`evaluate` as a gate: floors, and the comparison with a baseline."""

from twinfuzz_jax.pipeline.gate._baseline import Baseline, identity, read_baseline
from twinfuzz_jax.pipeline.gate._floors import model_to_judge, to_ship, wanted
from twinfuzz_jax.pipeline.gate._gate import Gate
from twinfuzz_jax.pipeline.gate._steps import Step, Steps, steps_against
