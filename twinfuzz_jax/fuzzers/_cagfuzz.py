"""CAGFuzz (Zhang et al., 2022): round trips through a CycleGAN, guided by coverage."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from twinfuzz_jax import _errors, data, evaluation, fuzzing, kernels, models, training
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.fuzzers import _shared
from twinfuzz_jax.fuzzing import Observation

_CALIBRATION_IMAGES, _CALIBRATION_QUANTILE = 500, 0.99
_NOISES, _LIKENESS = np.array([0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3], "f"), 0.85


def _cosine(a: jax.Array, b: jax.Array) -> jax.Array:
  return jnp.asarray(optax.cosine_similarity(a, b, epsilon=1e-12))


def _back(
  gan: training.CycleGAN,
  weights: Any,
  there: jax.Array,
  noise: jax.Array,
  key: jax.Array,
  shape: tuple[int, ...],
) -> jax.Array:
  return gan.back(
    weights, there + 2 * noise * jax.random.normal(key, there.shape), shape
  )


def tolerated_noise(
  gan: training.CycleGAN, weights: Any, split: data.Split
) -> np.float32:
  """The most noise that leaves round trips alike. Digits bear far more than photos."""

  def likeness(weights: Any, image: jax.Array) -> jax.Array:
    there, key = gan.there(weights, image), jax.random.key(0)
    trips = jax.vmap(lambda n: _back(gan, weights, there, n, key, image.shape))(_NOISES)
    return jax.vmap(kernels.ssim, (0, None))(trips, trips[0])

  part = split.first(32)
  found = _chunks.map_blocks(likeness, weights, part.take, len(part), 4, "noise")
  return _NOISES[np.median(found, 0) >= _LIKENESS].max(initial=_NOISES[1])


def cagfuzz(
  *,
  children: int = 20,
  noise: float | None = None,
  top: int = 5,
  features: str | models.Classifier = "lenet4",
  layer: str | None = None,
  min_similarity: float | None = None,
  threshold: float = 0.1,
  cumulative: bool = False,
  temperature: float = 2.0,
  gan_width: int = 8,
  gan_size: int | None = None,
  gan_steps: int = 1500,
  gan_batch_size: int = 8,
  gan_learning_rate: float = 2e-3,
  gan_classes: Sequence[int] | None = None,
) -> fuzzing.Fuzzer:
  """Keeps the round trips whose deep features stay closest. It ignores eps.

  Zhang et al., "CAGFuzz: Coverage-Guided Adversarial Generative Fuzzing Testing for
  Image-Based Deep Learning Systems", 2022.

  Args:
    children: Round trips of each parent, the paper's N1.
    noise: Added between the two generators, so that those differ. By default the most
      that leaves the typical one an SSIM of 0.85 to the noiseless one.
    top: How many of them are kept, the paper's K.
    features: The frozen network: an architecture to train, a model, or its path.
    layer: Its layer to read; by default the last before the logits.
    min_similarity: The cosine to the parent and to the origin. By default, what only
      1% of pairs of images of different classes reach.
    threshold: Of neuron coverage.
    cumulative: Queue for neurons new to the run, not for more than the parent has.
    temperature: Of the time priority, in steps.
    gan_width: The generators' first filters. The paper's code has 32.
    gan_size: The side that the CycleGAN works at; by default the images' own.
    gan_steps: Of its training.
    gan_batch_size: Images of each domain in one step.
    gan_learning_rate: Adam's.
    gan_classes: The numbers of two classes to translate between, as the authors' code
      does. By default, as their paper says, two random halves of the data.

  Example:
    >>> fuzzers.cagfuzz(noise=0, children=1).mutator.children
    1
  """
  _errors.check_number("top of cagfuzz", top, 1, whole=True)
  _errors.check_number("temperature of cagfuzz", temperature, 1e-6)
  _errors.check_number("noise of cagfuzz", noise or 0, 0)
  gan = training.CycleGAN(gan_width, gan_size)
  recipe = training.CycleGANRecipe(
    gan_steps, gan_batch_size, gan_learning_rate, gan_classes
  )
  given = (
    {}
    if features in models.ARCHITECTURES
    else {"features": _shared.open_model(features)}
  )

  def describe(network: models.Classifier, image: jax.Array) -> jax.Array:
    height, width, channels = network.input_shape
    if image.shape[2] != channels:
      image = image.mean(2, keepdims=True).repeat(channels, 2)
    image = jax.image.resize(image, (height, width, channels), "linear")
    return (
      network.apply(image[None])
      .activations[models.find_layer(network, layer).name]
      .ravel()
    )

  def calibrated(
    network: models.Classifier, subject: models.Classifier, split: data.Split
  ) -> float:
    part = split.first(_CALIBRATION_IMAGES)
    labels = evaluation.predict(subject, part) if part.labels is None else part.labels
    size = network.chunk_size
    found = _chunks.map_blocks(
      describe, network, part.take, len(part), size, "features"
    )
    found /= np.linalg.norm(found, axis=1, keepdims=True) + 1e-12
    across = (found @ found.T)[labels[:, None] != labels]
    return np.quantile(across, _CALIBRATION_QUANTILE) if len(across) else 0.9

  def prepare(
    subject: models.Classifier, split: data.Split, seed: int
  ) -> dict[str, Any]:
    made: dict[str, Any] = {}
    if not given:
      made["features"] = _shared.train_helper(
        str(features), subject, split, 5, seed + 1
      )
    least = min_similarity
    if least is None:
      least = calibrated((made | given)["features"], subject, split)
    made["min_similarity"] = np.float32(least)
    made["generators"] = weights = training.train_cyclegan(gan, split, recipe, seed)
    spread = tolerated_noise(gan, weights, split) if noise is None else noise
    return made | {"noise": np.float32(spread)}

  def check(subject: models.Classifier) -> None:
    _shared.neuron_count(subject)
    if given or layer:
      shape = (subject.input_shape, subject.class_names)
      models.find_layer(
        given.get("features") or models.create(str(features), *shape), layer
      )

  def active(observation: Observation) -> jax.Array:
    return (observation.neurons("layer") > threshold).sum()

  def begin(parent: Observation, _: jax.Array) -> dict[str, jax.Array]:
    network = parent.prepared["features"]
    return {
      "there": gan.there(parent.prepared["generators"], parent.image),
      "features": jnp.stack(
        [describe(network, x) for x in (parent.image, parent.origin)]
      ),
      "active": active(parent),
    }

  def step(parent: Observation, key: jax.Array) -> Observation:
    made, there = parent.prepared, parent.visit_state["there"]
    back = _back(gan, made["generators"], there, made["noise"], key, parent.image.shape)
    return parent.replace(image=back)

  def similarity(child: Observation) -> jax.Array:
    own = describe(child.prepared["features"], child.image)
    return _cosine(child.visit_state["features"], own[None]).min()

  alike = fuzzing.Filter(
    "deep_features",
    lambda child: similarity(child) - child.prepared["min_similarity"],
    minimum=0,
    top=top,
    remedy="Use the fuzzer's `min_similarity=0.5`, or raise its gan_steps.",
  )
  more_than_parent = fuzzing.Feedback(
    lambda child: active(child) > child.visit_state["active"],
    lambda c: fuzzing.Merged(c.measures, None, None),
  )
  new_to_run = fuzzing.new_coverage(evaluation.Criterion("nc", threshold))
  return fuzzing.Fuzzer(
    name="cagfuzz",
    needs_ball=True,
    check=check,
    prepare=prepare,
    given=given,
    mutator=fuzzing.Mutator(step, children=children, chained=False, begin=begin),
    case_filters=[alike],
    queue_filters=[alike],
    feedback=new_to_run if cumulative else more_than_parent,
    scheduler=fuzzing.weighted_pool(lambda waiting: -waiting.ages / temperature),
    scores={"similarity": similarity},
    bounded=False,
  )
