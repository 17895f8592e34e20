"""Learning-based testing (Rahman and Eisty, 2025): ranks inputs for a black box."""

from collections.abc import Sequence

import numpy as np

from twinfuzz_jax import _errors, evaluation, models
from twinfuzz_jax.selection import _mutants, _sprt, _surrogate
from twinfuzz_jax.selection._black_box import BlackBox
from twinfuzz_jax.selection._pool import Pool, Ranking

RULES = ("target", "published")
_MIN_QUERIES = 50


def _queries_for_surrogate(pool: Pool, queries: int) -> int:
  """`queries`, or what the black box's cap leaves after one for each input."""
  if not isinstance(box := pool.model, BlackBox):
    return queries
  if (left := box.queries_left_after(pool.inputs)) < _MIN_QUERIES:
    assert box.max_queries is not None
    raise _errors.InputError(
      f"`max_queries={box.max_queries}` is too few. Each distinct input takes one and "
      f"the surrogate at least {_MIN_QUERIES}, which makes "
      f"{int(box.max_queries - left) + _MIN_QUERIES:,}. Nothing was asked."
    )
  return int(min(queries, left))


def by_each_rule(
  pool: Pool,
  surrogate: str,
  queries: int,
  mutants: int,
  rate: float,
  operators: Sequence[str],
) -> dict[str, Ranking]:
  """Both rules' rankings, which share all the work."""
  learnt = _surrogate.learn(pool, surrogate, _queries_for_surrogate(pool, queries))
  model, size, splits = (
    learnt.classifier,
    pool.chunk_size,
    (learnt.held_out, pool.inputs),
  )
  references = {
    "target": [learnt.held_out.require_labels(), pool.predict(pool.inputs)],
    "published": [evaluation.predict(model, s, chunk_size=size) for s in splits],
  }
  drawn = _mutants.Mutants(model, learnt.held_out, operators, rate, pool.seed, size)
  found = zip(*drawn.classify(mutants, pool.inputs), strict=True)
  on_held, on_inputs = map(np.stack, found)
  facts = {
    "agreement": learnt.agreement[-1],
    "agreement_by_round": learnt.agreement,
    "agreement_on_inputs": float(np.equal(*(r[1] for r in references.values())).mean()),
    "surrogate_queries": learnt.queries,
    "mutants": len(on_inputs),
    "drawn": dict(drawn.counts),
  }
  rankings = {}
  for rule, (of_held, of_inputs) in references.items():
    threshold = _sprt.calibrate((on_held != of_held).mean(0))
    verdicts, taken = _sprt.decide(changed := on_inputs != of_inputs, threshold)
    counts = np.bincount(verdicts + 1, minlength=3).tolist()
    own = dict(zip(("cleared", "undecided", "flagged"), counts, strict=True))
    own |= {"rule": rule, "threshold": threshold}
    rankings[rule] = Ranking(
      _sprt.priorities(changed, verdicts, taken), facts=facts | own
    )
  return rankings


def lbt(
  pool: Pool,
  *,
  rule: str = "target",
  surrogate: str = "lenet5",
  queries: int = 5000,
  mutants: int = 120,
  rate: float = 0.03,
  operators: Sequence[str] = ("gf", "nai", "ns"),
) -> Ranking:
  """Puts first the inputs whose class changes most under mutants of a surrogate.

  Learning-based testing, after Rahman and Eisty, 2025 (arXiv 2509.23961). The outline
  is theirs; the numbers, the stopping rule and the ranking are ours.

  Args:
    pool: With `train`, whose labels are not read. Of the model, only classes are.
    rule: Compare the mutants with the "target"'s class, or as "published" with the
      surrogate's.
    surrogate: Its architecture.
    queries: The most that it learns from; fewer if the black box's cap requires.
    mutants: How many to test each input on.
    rate: The share of weights or units that a mutant changes.
    operators: Any of "gf", "nai" and "ns".

  Example:
    >>> pool = selection.Pool(split[:8], model, train=split[8:])
    >>> ranking = selection.lbt(pool, mutants=60)  # doctest: +SKIP
  """
  operators = operators if isinstance(operators, list | tuple) else [str(operators)]
  for kind, names, known in (
    ("rule", [rule], RULES),
    ("surrogate", [surrogate], models.ARCHITECTURES),
    ("operator", operators or [""], tuple(_mutants.OPERATORS)),
  ):
    for name in names:
      if name not in known:
        raise _errors.unknown(kind, name, known)
  _errors.check_number("queries of lbt", queries, _MIN_QUERIES, whole=True)
  _errors.check_number("mutants of lbt", mutants, 1, 10**4, whole=True)
  _errors.check_number("rate of lbt", rate, 0, 1)
  if len(pool.require_train()) < 2:
    raise _errors.InputError("A surrogate needs two training images or more.")
  if not pool.inputs:
    return Ranking(np.zeros(0))
  return by_each_rule(pool, surrogate, queries, mutants, rate, operators)[rule]
