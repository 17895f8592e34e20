"""Schedulers choose, on the host, which entries of the queue to mutate next."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from twinfuzz_jax.fuzzing._calls import check_calls, no_state
from twinfuzz_jax.fuzzing._observation import PyTree

NO_BATCH_LIMIT = 2048  # As `Scheduler.batch_size`, it leaves the size to the devices.
_POOL_BATCHES = 4


class Details(NamedTuple):
  """How the engine computes what `Waiting` gives only on request."""

  scores: Callable[[], dict[str, np.ndarray]]
  seed_state: Callable[[], PyTree]
  finds: Callable[[], tuple[np.ndarray, np.ndarray]]  # Cases and faults.
  state: PyTree


class _WaitingFields(NamedTuple):
  seeds: np.ndarray
  ages: np.ndarray
  visits: np.ndarray
  is_seed: np.ndarray


class Waiting(_WaitingFields):
  """The queue as a scheduler sees it, oldest entry first.

  It unpacks into the four arrays below. Its other attributes are computed when first
  read, which must be within the call that it was passed to.

  Attributes:
    seeds: Each entry's root seed. Seeds are numbered from 0, as they are made.
    ages: Steps since it was queued.
    visits: How often it has been chosen.
    is_seed: It is a root seed itself.
  """

  _details: Details

  def _replace(self, **changes: np.ndarray) -> Self:
    changed = super()._replace(**changes)
    vars(changed).update(vars(self))
    return changed

  @functools.cached_property
  def scores(self) -> dict[str, np.ndarray]:
    """Each entry's `Fuzzer.scores`, `ssim`, `distance` and any `severity`, by name."""
    return self._details.scores()

  @functools.cached_property
  def seed_state(self) -> PyTree:
    """The feedback's state of each entry's root seed."""
    return self._details.seed_state()

  @property
  def cases(self) -> np.ndarray:
    """How many each entry's root seed has led to, the last step's included."""
    return self._details.finds()[0]

  @property
  def faults(self) -> np.ndarray:
    """How many of those cases the subject gets wrong."""
    return self._details.finds()[1]

  @property
  def state(self) -> PyTree:
    """The scheduler's own: from `Scheduler.init`, or the last `Choice` that had one."""
    return self._details.state


class _ChoiceFields(NamedTuple):
  positions: np.ndarray
  energy: np.ndarray | None = None
  leave: np.ndarray | None = None


class Choice(_ChoiceFields):
  """The entries to mutate next. It unpacks into the first three attributes.

  Attributes:
    positions: Into `Waiting`; at most the batch size. It may be empty only if a seed is
      newly retired, and the scheduler is then asked again.
    energy: Children for each; by default all C. Others are not computed.
    leave: The positions to remove; by default the chosen.
    retire: Root seeds, as in `Waiting.seeds`. Their entries leave the queue, and after
      this step neither they nor their children join it again.
    state: The scheduler's next state; None keeps it.
  """

  retire: np.ndarray | None = None
  state: PyTree = None

  def __new__(
    cls,
    positions: np.ndarray,
    energy: np.ndarray | None = None,
    leave: np.ndarray | None = None,
    *,
    retire: np.ndarray | None = None,
    state: PyTree = None,
  ) -> Self:
    choice = super().__new__(cls, positions, energy, leave)
    choice.retire, choice.state = retire, state
    return choice

  def _replace(self, **changes: PyTree) -> Self:
    return type(self)(**self._asdict() | vars(self) | changes)


class Roster(NamedTuple):
  """Every seed made so far, as `Scheduler.admit` sees it. Arrays are by seed number.

  Attributes:
    seed_state: The feedback's. A new seed's comes from the pass that screened it.
    faults: How many of the seed's cases the subject gets wrong.
    idle: It is not retired, and none of its entries is in the queue.
    unscreened: How many images have not yet been tried as seeds.
    cases_per_seed: As in `Options`.
  """

  seed_state: PyTree
  faults: np.ndarray
  idle: np.ndarray
  unscreened: int
  cases_per_seed: int | None


class Admission(NamedTuple):
  """What `Scheduler.admit` decides.

  Attributes:
    seeds: The numbers of those that join the queue.
    screen: In their place, try at least so many more images as seeds, and ask again.
    retire: As in `Choice`.
  """

  seeds: np.ndarray | None = None
  screen: int = 0
  retire: np.ndarray | None = None


def _oldest(waiting: Waiting, batch_size: int, _: np.random.Generator) -> Choice:
  return Choice(np.arange(min(batch_size, len(waiting.seeds))))


def _top_up(waiting: Waiting, batch_size: int) -> int:
  return batch_size - len(waiting.seeds)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scheduler:
  """Hands out entries and energy, on the host. By default: first in, first out.

  Attributes:
    choose: (queue, batch size, generator) -> this step's parents.
    intake: (queue, batch size) -> how many seeds join first. They cycle.
    batch_size: The most that the default batch size may be. Left at 2048, it lets
      several accelerators take that many parents each.
    patience: A run gives up after so many visits to each seed without a case.
    init: (the most seeds that the run can have) -> its first state, a pytree of arrays.
      Checkpoints hold it, so a resumed run chooses as an unbroken one would.
    repeats: Where seeds are too few for `intake`, each joins several times, so that
      steps stay full. It suits a mutator whose children are random.
    admit: In place of `intake`: (all seeds, how many more entries would fill a batch)
      -> which seeds join. The time of screening then counts in `Stats.seconds`. The run
      has no default limit, and ends when the queue is empty and no seed is admitted.
  """

  choose: Callable[[Waiting, int, np.random.Generator], Choice] = _oldest
  intake: Callable[[Waiting, int], int] = _top_up
  batch_size: int = NO_BATCH_LIMIT
  patience: int = 3
  init: Callable[[int], PyTree] = no_state
  repeats: bool = False
  admit: Callable[[Roster, int], Admission] | None = None

  def __post_init__(self) -> None:
    check_calls(self, choose="queue, batch_size, rng", intake="queue, batch_size")
    check_calls(self, init="max_seeds", admit="roster, room")


def weighted_pool(priority: Callable[[Waiting], np.ndarray]) -> Scheduler:
  """Draws parents without replacement, by the softmax of their priority.

  Entries stay until newer ones push them out of a pool of four batches. Half a
  batch of seeds joins at each step, so that no few lineages take over.

  Example:
    >>> newest_first = fuzzing.weighted_pool(lambda waiting: -waiting.ages)
  """

  def choose(waiting: Waiting, size: int, rng: np.random.Generator) -> Choice:
    count = len(waiting.seeds)
    drawn = np.argsort(-priority(waiting) - rng.gumbel(size=count))[:size]
    return Choice(np.sort(drawn), leave=np.arange(count - _POOL_BATCHES * size))

  def intake(waiting: Waiting, size: int) -> int:
    return max(size - len(waiting.seeds), (size + 1) // 2)

  return Scheduler(choose=choose, intake=intake)
