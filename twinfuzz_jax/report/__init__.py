"""The report page and the closing table, both made from `results.json`."""

from twinfuzz_jax.report._comparison import (
  comparison_latex,
  comparison_markdown,
  comparison_page,
  comparison_records,
)
from twinfuzz_jax.report._comparison_plots import comparison_files, comparison_plots
from twinfuzz_jax.report._gallery import Picker
from twinfuzz_jax.report._hardening_text import warnings as hardening_warnings
from twinfuzz_jax.report._page import render
from twinfuzz_jax.report._pooling import pool
from twinfuzz_jax.report._runs import TRAINING_EPS, Run, runs_of, with_training_eps
from twinfuzz_jax.report._swept import swept_curves
from twinfuzz_jax.report._terminal import summary
from twinfuzz_jax.report._text import leading_model
from twinfuzz_jax.report._threat_text import describe as describe_threat

# The other names above serve this project's own layers, and may change.
__all__: list[str] = []
