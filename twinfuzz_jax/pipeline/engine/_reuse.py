"""Finds a stage that another work directory has made already."""

import functools
import pathlib

from twinfuzz_jax import _errors, _sources, store
from twinfuzz_jax.pipeline.engine._job import Stage


@functools.lru_cache(maxsize=4096)
def _opened(folder: pathlib.Path, version: tuple[int, int]) -> store.Workdir:
  try:
    return store.Workdir.open(folder)
  except _errors.InputError:  # A damaged or newer one has nothing to give.
    return store.Workdir(folder)


def _mean_the_same(ours: store.Workdir, theirs: store.Workdir) -> bool:
  """Whether each fingerprint of release 0.1 stands for the same code in both."""
  meanings = {old: today for today, old in (ours.aliases or {}).items()}
  pairs = (theirs.aliases or {}).items()
  return all(meanings.get(old, today) == today for today, old in pairs)


def maker(folder: str, workdir: store.Workdir, stage: Stage) -> store.Workdir | None:
  """A directory under --reuse where this release made the stage from these inputs."""
  ours, root = workdir.stages, pathlib.Path(folder)
  after = [name for name in stage.after if name in ours]
  for depth in ("*", "*/*"):
    for manifest in sorted(root.glob(f"{depth}/{store.MANIFEST}")):
      status = manifest.stat()
      other = _opened(manifest.parent, (status.st_mtime_ns, status.st_size))
      record = other.stages.get(stage.name)
      if (
        record
        and (record.key, record.after) == (stage.key, after)
        and record.versions.get("source") == _sources.of_this_package()
        and all(other.stages[name].same_as(ours[name]) for name in after)
        and _mean_the_same(workdir, other)
        and not other.altered(stage.name)
      ):
        return other
  return None
