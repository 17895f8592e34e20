"""Threats by the names that flags use."""

from twinfuzz_jax import _plugins
from twinfuzz_jax.threats import _geometry, _threat
from twinfuzz_jax.threats._threat import Threat

# Any object may come back: `check` says best what a threat lacks.
THREATS = _plugins.Registry[Threat]("threat", object, {"rotation": _geometry.rotation})


def named(name: str, limit: float | None, level: int) -> Threat:
  """A threat up to `limit`; with none, a built-in's `level` or a plug-in's default."""
  threat = THREATS.build(name, {}, *([] if limit is None else [limit]))
  if limit is None and name in THREATS.built_in:
    return _threat.at_levels(threat)[level]
  return threat
