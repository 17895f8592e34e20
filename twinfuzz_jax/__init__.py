"""Finds where an image classifier fails, retrains it, and scores it honestly.

Images are float32, channels last, in [0, 1]. Each subpackage's `__all__` is
public; modules whose names start with an underscore are not.
"""

from twinfuzz_jax._errors import InputError

__version__ = "0.3.0"
__all__ = ["InputError", "__version__"]
