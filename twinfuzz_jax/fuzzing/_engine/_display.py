"""Shows a campaign's progress, with the images broken first."""

from typing import Self

from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.fuzzing import _options, _parts, _stats
from twinfuzz_jax.fuzzing._engine import _seeds


class Display:
  """A bar that fills with the cases wanted, or else with the images settled."""

  def __init__(
    self,
    stats: _stats.Stats,
    options: _options.Options,
    fuzzer: _parts.Fuzzer,
    seeds: _seeds.Seeds,
  ) -> None:
    self._stats, self._seeds = stats, seeds
    # A scheduler that admits seeds leaves the hardest for last, and is meant to slow.
    self._tells_stall = not fuzzer.scheduler.admit
    self._by_images = bool(fuzzer.scheduler.admit and not options.num_cases)
    if self._by_images:
      self._bar = _progress.bar("fuzzing", seeds.capacity, "images settled")
    else:
      self._bar = _progress.bar("fuzzing", options.num_cases, "cases")

  def __enter__(self) -> Self:
    self.update()
    return self

  def __exit__(self, *_: object) -> None:
    self._bar.close()

  def update(self) -> None:
    stats, done = self._stats, self._stats.cases
    if self._by_images:
      done = stats.candidates - stats.seeds + int(self._seeds.retired.sum())
    broken = f"{stats.origins_broken:,} images broken"
    self._bar.set_description_str(broken, refresh=False)
    self._bar.update(done - self._bar.n)
    if self._tells_stall and stats.stalled_after is not None:
      self._tells_stall = False
      line = "  %d images broken, and it has all but stopped finding new ones"
      _progress.log.info(line, stats.origins_broken)
