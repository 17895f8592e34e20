"""The `twinfuzz` command: flags in, exit code out."""

from twinfuzz_jax.cli._main import main

__all__ = ["main"]
