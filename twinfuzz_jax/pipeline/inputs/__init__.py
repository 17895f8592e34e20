"""The data, models and methods that the settings name, opened and checked."""

from twinfuzz_jax.pipeline.inputs import held_out
from twinfuzz_jax.pipeline.inputs._class_order import other_order
from twinfuzz_jax.pipeline.inputs._inputs import Inputs
from twinfuzz_jax.pipeline.inputs._methods import NEAR_CHANCE_SIZE, Methods
