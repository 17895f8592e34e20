"""Fingerprints of models and plug-ins, as one work directory knows them.

Release 0.1 took them in another way. A directory that it began keeps the values that
it recorded, so that its stages and checkpoints still match, and notes which of today's
fingerprints each stands for.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _files, _plugins, attacks, models, store
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline.settings import Settings


def hashed(value: Any) -> dict[str, str]:
  """Stands for contents too large to store."""
  text = json.dumps(value, sort_keys=True, default=repr)
  return {"sha256": hashlib.sha256(text.encode()).hexdigest()[:16]}


class Fingerprints:
  """For a directory, and the one that it branches from: by default itself."""

  def __init__(
    self, settings: Settings, workdir: store.Workdir, source: store.Workdir
  ) -> None:
    self._settings = settings
    self._earlier = workdir if workdir.commands else source
    aliases = self._earlier.aliases
    workdir.aliases = self._aliases = None if aliases is None else dict(aliases)

  def _as_recorded(self, today: str, then: Callable[[], str]) -> str:
    if self._aliases is None:
      return today
    if today not in self._aliases:
      old = then()
      # A recorded value that stands for another fingerprint is of code since edited.
      if self._may_hold(old) and old not in self._aliases.values():
        self._aliases[today] = old
    return self._aliases.get(today, today)

  def _may_hold(self, fingerprint: str) -> bool:
    """Whether a finished stage has this fingerprint, or a checkpoint could have it."""
    earlier = self._earlier
    records = {name: (r.key, r.result) for name, r in earlier.stages.items()}
    checkpoints = earlier.path.glob(f"{store.UNFINISHED}/*/*")
    return fingerprint in str(records) or (earlier.first_release and any(checkpoints))

  def plugin(self, name: str) -> str:
    if not _plugins.is_reference(name):
      return name
    today = _plugins.fingerprint(name)
    return self._as_recorded(today, lambda: _plugins.first_release_fingerprint(name))

  def keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {k: self.plugin(v) if isinstance(v, str) else v for k, v in keywords.items()}

  def attacks(self, chosen: Iterable[attacks.Attack]) -> list[Any]:
    return [{"name": self.plugin(a.name), **a.settings} for a in chosen]

  def model(self, model: models.Classifier, flag: str = "") -> dict[str, str]:
    """`flag` is "model" or "vulnerable", if the model is the directory's own."""
    today = hashed(models.fingerprint(model))["sha256"]

    def then() -> str:
      old = hashed(models.first_release_fingerprint(model))["sha256"]
      return old if old == today else self._under_another_jax(model, flag) or old

    return {"sha256": self._as_recorded(today, then)}

  def _under_another_jax(self, model: models.Classifier, flag: str) -> str | None:
    """What release 0.1 recorded, if it hashed a trace that this JAX cannot repeat."""
    earlier = self._earlier
    records = [
      record
      for record in earlier.stages.values()
      if isinstance(record.key.get(flag), dict)
      and record.versions["jax"] != jax.__version__
    ]
    if not records or not self._looks_unchanged(model, flag, records[0].key):
      return None
    return records[0].key[flag]["sha256"]

  def _looks_unchanged(
    self, model: models.Classifier, flag: str, key: Mapping[str, Any]
  ) -> bool:
    earlier = self._earlier
    preprocessing = ("mean", "std", "channel_order")
    if any(getattr(self._settings, name) != key.get(name) for name in preprocessing):
      return False
    twin = "resistant" if flag == "model" and key.get("vulnerable") else "vulnerable"
    copy = earlier.stages.get(twin)
    if copy and not copy.result["trained"]:
      stored = _files.read_arrays(earlier.path / f"models/{twin}/weights.npz")
      weights = models.flat_weights(model)
      return stored.keys() == weights.keys() and all(
        np.array_equal(stored[name], weights[name]) for name in weights
      )
    path, manifest = earlier.flags.get(flag, ""), earlier.path / store.MANIFEST
    newer = os.path.exists(path) and os.path.getmtime(path) > manifest.stat().st_mtime
    if newer or path != getattr(self._settings, flag):
      return False
    log.warning(
      "Release 0.1 began %s under another JAX, so --%s cannot be checked against it, "
      "and is taken to be unchanged. If it has changed, use a new --workdir.",
      earlier.path,
      flag,
    )
    return True
