"""`python -m twinfuzz_jax` is the `twinfuzz` command."""

import sys

from twinfuzz_jax import cli

if __name__ == "__main__":
  sys.exit(cli.main())
