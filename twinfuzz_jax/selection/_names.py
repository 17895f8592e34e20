"""Methods by the names that flags use."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _plugins, selection
from twinfuzz_jax.selection._pool import Pool, Ranking

_METHODS = (
  *("lbt", "deepgini", "dsa", "lsa", "coverage", "random"),
  *("fol", "loss", "be_st", "km_st"),
)


def _rank(
  name: str, method: Callable[[Pool], Ranking | np.ndarray], pool: Pool
) -> Ranking:
  made = method(pool)
  made = made if isinstance(made, Ranking) else Ranking(made)
  scores = np.asarray(made.scores)
  if scores.shape != (len(pool.inputs),) or scores.dtype.kind not in "biuf":
    raise _errors.InputError(
      f"{name} must return a number for each of the {len(pool.inputs)} inputs, or a "
      f"Ranking of those; not {scores.dtype} values of shape {scores.shape}."
    )
  return Ranking(scores.astype(float), facts=made.facts)


def named(name: str, keywords: Mapping[str, Any]) -> Callable[[Pool], Ranking]:
  built_in = {method: getattr(selection, method) for method in _METHODS}
  method = _plugins.Registry("method", object, built_in).find(name)
  _plugins.check_keywords(name, method, keywords, leading=1)
  return functools.partial(_rank, name, functools.partial(method, **keywords))


def check_method(name: str, keywords: Mapping[str, Any], empty: Pool) -> None:
  """Raises for bad settings before any work, by running a built-in on no inputs."""
  method = named(name, keywords)
  if name in _METHODS:
    method(empty)
