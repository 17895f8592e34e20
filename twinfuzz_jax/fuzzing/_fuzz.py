"""A whole campaign in one call."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import data, models, threats
from twinfuzz_jax.fuzzing import _cases, _options, _parts, _stats
from twinfuzz_jax.fuzzing._engine._loop import Campaign
from twinfuzz_jax.fuzzing._observation import PyTree


class Findings(NamedTuple):
  """What `fuzz` returns."""

  cases: _cases.Cases
  stats: _stats.Stats


def fuzz(
  fuzzer: _parts.Fuzzer,
  subject: models.Classifier,
  split: data.Split,
  budget: threats.Threat,
  options: _options.Options | None = None,
  *,
  vulnerable: models.Classifier | None = None,
  resistant: models.Classifier | None = None,
  starts: np.ndarray | None = None,
  prepared: Mapping[str, PyTree] | None = None,
) -> Findings:
  """Fuzzes a model and returns all cases in memory. `Campaign` streams them.

  Args:
    fuzzer: The method.
    subject: The model under test.
    split: The clean images to start from. Without labels, the subject's
      predictions stand in.
    budget: The ball around each clean image, or any other `Threat`.
    options: The seeds, limits and sizes.
    vulnerable: The subject's weaker twin, on which candidates are made.
    resistant: Or its stronger twin, which then guides mutation.
    starts: Candidates in place of attacks' results, one image for each row of `split`.
      Only the ball takes them.
    prepared: What `fuzzer.prepare` returned earlier; by default it is called on
      `split`.
  """
  campaign = Campaign(
    fuzzer,
    subject,
    split,
    budget,
    options,
    vulnerable=vulnerable,
    resistant=resistant,
    starts=starts,
    prepared=prepared,
  )
  return Findings(_cases.join(list(campaign)), campaign.stats)
