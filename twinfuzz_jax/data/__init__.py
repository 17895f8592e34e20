"""Data sets: readers, checks, and splits that stay compact in memory."""

from twinfuzz_jax._resize import Resize
from twinfuzz_jax.data._arrays import from_arrays
from twinfuzz_jax.data._classes import listed, natural_order
from twinfuzz_jax.data._dataset import Dataset, Split, Stored
from twinfuzz_jax.data._fifth import SHARE as HELD_OUT_SHARE
from twinfuzz_jax.data._fifth import divided
from twinfuzz_jax.data._formats._detect import holds_pictures
from twinfuzz_jax.data._load import load, load_as_first_release
from twinfuzz_jax.data._pictures._cache import cache_root

# The other names above serve this project's own layers, and may change.
__all__ = ["Dataset", "Resize", "Split", "from_arrays", "load"]
