"""Attacks by the names that flags use."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.attacks import (
  _apgd,
  _attack,
  _carlini_wagner,
  _deepfool,
  _gradient,
  _jsma,
  _nearest,
  _search,
  _square,
)

_FACTORIES: dict[str, Callable[..., _attack.Attack]] = {
  "fgsm": _gradient.fgsm,
  "bim": _gradient.bim,
  "mim": _gradient.mim,
  "pgd": _gradient.pgd,
  "pgd_margin": functools.partial(_gradient.pgd, loss="margin"),
  "deepfool": _deepfool.deepfool,
  "apgd_ce": _apgd.apgd_ce,
  "apgd_t": _apgd.apgd_t,
  "square": _square.square,
  "cw": _carlini_wagner.cw,
  "jsma": _jsma.jsma,
  "nearest": _nearest.nearest,
  "search": _search.search,
}
ATTACKS = _plugins.Registry[_attack.Attack]("attack", _attack.Attack, _FACTORIES)


def named(
  names: Sequence[str], keywords: Mapping[str, Any]
) -> tuple[_attack.Attack, ...]:
  """Builds each attack with those of the keywords that it takes."""
  factories = {name: ATTACKS.find(name) for name in names}
  built, known = [], set()
  for name, factory in factories.items():
    parameters = inspect.signature(factory).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    own = {k: v for k, v in keywords.items() if takes_all or k in parameters}
    known |= {*parameters, *own}
    attack = ATTACKS.build(name, own)
    if _plugins.is_reference(name):
      # Results go by name, and a variant of PGD must not pass for PGD.
      attack = dataclasses.replace(attack, name=name)
    built.append(attack)
  if unknown := sorted(keywords.keys() - known):
    raise _errors.unknown(f"setting of {' or '.join(names)}", unknown[0], sorted(known))
  return tuple(built)
