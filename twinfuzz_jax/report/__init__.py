"""The report page and the closing table, both made from `results.json`."""

from twinfuzz_jax.report._comparison import files as comparison_files
from twinfuzz_jax.report._comparison import latex as comparison_latex
from twinfuzz_jax.report._comparison import markdown as comparison_markdown
from twinfuzz_jax.report._comparison import page as comparison_page
from twinfuzz_jax.report._comparison import plots as comparison_plots
from twinfuzz_jax.report._comparison import records as comparison_records
from twinfuzz_jax.report._gallery import Picker
from twinfuzz_jax.report._page import render
from twinfuzz_jax.report._pooling import pool
from twinfuzz_jax.report._runs import Run
from twinfuzz_jax.report._text import budget as describe_budget
from twinfuzz_jax.report._text import summary

# The other names above serve this project's own layers, and may change.
__all__: list[str] = []
