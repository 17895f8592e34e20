"""ADAPT (Lee et al., 2020): learns, for each seed, which neurons to raise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, fuzzing
from twinfuzz_jax.fuzzers import _adapt_strategies as strategies
from twinfuzz_jax.fuzzers import _shared
from twinfuzz_jax.fuzzing import Observation

_GENERATIONS_KEPT = 3


class Learner(NamedTuple):
  """What one seed's search knows. An episode tries one strategy, from the seed."""

  episode: jax.Array  # The present one; -1 before the first.
  counts: jax.Array  # [N]: how many inputs covered each neuron.
  in_errors: jax.Array  # [N]: covered by an input that changed the class.
  upcoming: jax.Array  # [population, 29]: the generation being tried.
  tried: jax.Array  # [records, 29]: the latest episodes' strategies,
  covered: jax.Array  # [records, bytes]: and what each covered.


class _Measures(NamedTuple):
  """What feedback needs of a child."""

  active: jax.Array  # [N]: the neurons that it covers.
  changed_class: jax.Array
  starts_episode: jax.Array
  strategy: jax.Array


def _one_entry_of_each_seed(episodes: int) -> fuzzing.Scheduler:
  """A seed's mutants in order; once they run out, the seed again for a new episode."""

  def choose(
    waiting: fuzzing.Waiting, size: int, _: np.random.Generator
  ) -> fuzzing.Choice:
    order = np.argsort(waiting.is_seed, kind="stable")
    chosen = np.sort(order[np.unique(waiting.seeds[order], return_index=True)[1]])[
      :size
    ]
    stays = waiting.is_seed[chosen] & (waiting.visits[chosen] + 1 < episodes)
    return fuzzing.Choice(chosen, leave=chosen[~stays])

  return fuzzing.Scheduler(
    choose=choose,
    intake=lambda waiting, size: size - waiting.is_seed.sum(),
    batch_size=128,
    patience=episodes,
  )


def adapt(
  *,
  neurons: int = 10,
  steps: int = 3,
  step_size: float = 0.1,
  threshold: float = 0.5,
  population: int = 100,
  generations: int = 3,
  max_relative_distance: float = 0.5,
  bounded: bool = True,
) -> fuzzing.Fuzzer:
  """Evolves strategies towards those that cover most. It works on a batch of seeds.

  Lee et al., "Effective White-Box Testing of Deep Neural Networks with Adaptive
  Neuron-Selection Strategy", 2020.

  Args:
    neurons: How many a strategy selects at each visit.
    steps: In one visit.
    step_size: Times the raw gradient.
    threshold: Of neuron coverage.
    population: The strategies in a generation; half as many are parents.
    generations: How many a seed gets before the next takes its place.
    max_relative_distance: Of a mutant that is queued.
    bounded: False lets mutants leave the budget's ball.

  Example:
    >>> fuzzers.adapt(population=10, generations=2).scheduler.patience
    20
  """
  for name, value in {"neurons": neurons, "generations": generations}.items():
    _errors.check_number(f"{name} of adapt", value, 1, whole=True)
  _errors.check_number("population of adapt", population, 2, 1000, whole=True)
  population += population % 2
  records = _GENERATIONS_KEPT * population

  def active(observation: Observation) -> jax.Array:
    return observation.neurons("means")[: -observation.model.num_classes] > threshold

  def init_seed(seed: Observation) -> Learner:
    first = active(seed)
    upcoming = jnp.zeros((population, strategies.FEATURES), jnp.float16)
    tried = jnp.zeros((records, strategies.FEATURES), jnp.float16)
    covered = jnp.zeros((records, -(-len(first) // 8)), jnp.uint8)
    counts, in_errors = first.astype(jnp.int32), jnp.zeros_like(first)
    return Learner(jnp.int32(-1), counts, in_errors, upcoming, tried, covered)

  def begin(parent: Observation, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    s, limit = parent.seed_state, strategies.LIMIT
    uniform = jax.random.uniform(key, (strategies.FEATURES,), float, -limit, limit)
    new = jnp.where(
      s.episode + 1 < population, uniform, s.upcoming[(s.episode + 1) % population]
    )
    strategy = jnp.where(parent.is_seed, new, s.tried[s.episode % records])
    scores = strategies.neuron_scores(strategy, parent.run_state, s.counts, s.in_errors)
    return strategy, _shared.top_mask(scores, neurons)

  def objective(observation: Observation) -> jax.Array:
    chosen = observation.visit_state[1]
    raised = (chosen * observation.neurons()[: len(chosen)]).sum()
    return 0.5 * raised - 0.5 * jax.nn.softmax(observation.logits)[observation.target]

  def measure(child: Observation) -> _Measures:
    changed = child.logits.argmax() != child.target
    return _Measures(
      active(child), changed, jnp.asarray(child.is_seed), child.visit_state[0]
    )

  def learn(
    s: Learner, measures: _Measures, real: jax.Array
  ) -> tuple[jax.Array, Learner]:
    """One seed's visit. The scheduler never gives a seed two rows of a step."""
    on, changed, is_new, strategy = measures
    on &= real[:, None]
    before = s.counts + jnp.cumsum(on, 0) - on
    episode = s.episode + is_new[0]
    slot = episode % records
    so_far = jnp.where(is_new[0], 0, s.covered[slot])
    return (on & (before == 0)).any(1), s._replace(
      episode=episode,
      counts=s.counts + on.sum(0),
      in_errors=s.in_errors | (on & changed[:, None]).any(0),
      tried=s.tried.at[slot].set(strategy[0].astype(jnp.float16)),
      covered=s.covered.at[slot].set(so_far | jnp.packbits(on.any(0))),
    )

  def next_generation(s: Learner, key: jax.Array) -> jax.Array:
    best = strategies.parents(
      s.covered, jnp.arange(records) <= s.episode, population // 2
    )
    return strategies.breed(key, s.tried[best].astype(float)).astype(jnp.float16)

  def merge(c: fuzzing.Children) -> fuzzing.Merged:
    rose, s = jax.vmap(learn)(c.seed_state, c.measures, c.real)
    # Bred anew at each visit of a generation's last episode, so that all of it counts.
    due = (s.episode % population == population - 1) & (c.seeds >= 0)

    def breed_due(row: tuple[jax.Array, Learner, jax.Array]) -> jax.Array:
      return jax.lax.cond(row[0], next_generation, lambda s, _: s.upcoming, *row[1:])

    upcoming = jax.lax.cond(
      due.any(), lambda: jax.lax.map(breed_due, (due, s, c.keys)), lambda: s.upcoming
    )
    return fuzzing.Merged(rose, s._replace(upcoming=upcoming), c.run_state)

  return fuzzing.Fuzzer(
    name="adapt",
    check=_shared.neuron_count,
    mutator=fuzzing.ascend(
      objective, steps=steps, step_size=step_size, rule="raw", jitter=0, begin=begin
    ),
    case_filters=[_shared.CLASS_CHANGE],
    queue_filters=[_shared.within(max_relative_distance)],
    feedback=fuzzing.Feedback(
      measure,
      merge,
      init_seed=init_seed,
      init_run=lambda model, _: strategies.fixed_features(model),
    ),
    scheduler=_one_entry_of_each_seed(generations * population),
    scores={
      "episode": lambda observation: (
        observation.seed_state.episode + observation.is_seed
      )
    },
    bounded=bounded,
  )
