"""The attacks behind TwinFuzz's tables, rebuilt from a description of its code.

They exist to reproduce the paper's baselines, and are no attacks of twinfuzz_jax.
`deepfool` above all measures no robustness: its images lie far outside [0, 1].

python -m experiments.papers.twinfuzz.authors_attacks

That command checks them on the authors' own MNIST twins, which it needs in data/models.
"""

import functools
import json
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from experiments import RESULTS
from twinfuzz_jax import attacks, data, evaluation, kernels, models
from twinfuzz_jax.data._dataset import Stored

BUDGET = kernels.Budget(0.4)
_DEEPFOOL_STEPS, _OVERSHOOT = 50, 0.02
_BLOCK = 500

# (model, clean images) -> the attacked images, and the classes that they should leave
Attack = Callable[[models.Classifier, data.Split], tuple[np.ndarray, np.ndarray]]


def unchecked_split(images: np.ndarray, labels: np.ndarray) -> data.Split:
  """As `data.from_arrays`, which would refuse pixels outside [0, 1]."""
  return data.Split(Stored(images), np.arange(len(images)), labels.astype(np.int32))


@jax.jit
def _deepfool(
  model: models.Classifier, image: jax.Array
) -> tuple[jax.Array, jax.Array]:
  start = image - 0.5
  label = model(start).argmax()

  def gaps(x: jax.Array) -> jax.Array:
    probabilities = jax.nn.softmax(model(x))
    return probabilities - probabilities[label]

  def moved(offset: jax.Array) -> jax.Array:
    return start + (1 + _OVERSHOOT) * offset

  def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    count, offset = state
    normals = jax.jacrev(gaps)(moved(offset))
    lengths = jnp.linalg.vector_norm(normals, axis=(1, 2, 3))
    distances = jnp.where(lengths > 0, abs(gaps(moved(offset))) / lengths, jnp.inf)
    k = distances.argmin()
    return count + 1, offset + (distances[k] + 1e-4) * normals[k] / lengths[k]

  def unchanged(state: tuple[jax.Array, jax.Array]) -> jax.Array:
    count, offset = state
    is_same = model(moved(offset)).argmax() == label
    return is_same & jnp.isfinite(offset).all() & (count < _DEEPFOOL_STEPS)

  _, offset = jax.lax.while_loop(unchanged, step, (0, jnp.zeros_like(image)))
  return jnp.where(jnp.isfinite(offset).all(), moved(offset), start), label


def deepfool(
  model: models.Classifier, split: data.Split
) -> tuple[np.ndarray, np.ndarray]:
  """DeepFool on pixels less 0.5 and on probabilities, with no clipping.

  A confident model's probabilities are almost flat, so the first step is huge.
  """
  images, labels = zip(*(_deepfool(model, x) for x in split.images), strict=True)
  return np.stack(images), np.stack(labels)


def _on_probabilities(attack: attacks.Attack) -> Attack:
  """The attack, with the model's probabilities taken for its logits."""

  def perturb(model: models.Classifier, *others: jax.Array) -> jax.Array:
    return attack.perturb(lambda x: jax.nn.softmax(model(x)), *others)

  run = functools.partial(attacks.run, attacks.Attack(attack.name, perturb))
  return lambda model, split: (
    run(model, split.images, split.labels, BUDGET).images,
    evaluation.predict(model, split),
  )


ATTACKS: dict[str, Attack] = {
  "deepfool": deepfool,
  "bim": _on_probabilities(attacks.bim(steps=20, step_size=0.2)),
  "mim": _on_probabilities(attacks.mim(steps=20, step_size=0.2)),
}


def successes(
  attack: Attack, model: models.Classifier, split: data.Split, count: int
) -> tuple[data.Split, data.Split]:
  """The first `count` images whose class the attack changed, and their origins.

  As in the authors' code, an image's label is the class that it was moved from.
  """
  images, labels, rows = [], [], np.zeros(0, int)
  for first in range(0, len(split), _BLOCK):
    made = unchecked_split(*attack(model, split[first : first + _BLOCK]))
    changed = np.flatnonzero(evaluation.predict(model, made) != made.labels)
    images.append(made.take(changed))
    labels.append(made.labels[changed])
    rows = np.append(rows, first + changed)
    if len(rows) >= count:
      break
  found = unchecked_split(np.concatenate(images), np.concatenate(labels))
  return found[:count], split[rows[:count]]


def accuracy(model: models.Classifier, split: data.Split) -> float:
  return float(np.mean(evaluation.predict(model, split) == split.labels))


def main() -> None:
  vulnerable, resistant = (
    models.load(f"data/models/lenet5_mnist_{name}.h5")
    for name in ("vulnerable", "resistant")
  )
  test, found = data.load("data/mnist").test, {}
  for name, attack in ATTACKS.items():
    frozen, origins = successes(attack, vulnerable, test, 1000)
    distances = abs(frozen.images - origins.images).max((1, 2, 3))
    found[name] = {
      "accuracy": accuracy(resistant, frozen),
      "median_distance": round(float(np.median(distances)), 2),
    }
  (RESULTS / "authors_attacks.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
