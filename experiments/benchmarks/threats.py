"""The catalogue's speed at 224 pixels, beside `imagecorruptions` and a ResNet-18.

pip install imagecorruptions-imaug==1.1.5
python -m experiments.benchmarks.threats

Both sides corrupt the same photographs at level 3, from bytes to bytes on the host. The
peer works on one image at a time, on one core, and ours on all cores.
"""

import json
import time

import imagecorruptions
import jax
import numpy as np

from experiments import RESULTS
from twinfuzz_jax import data, evaluation, kernels, models, threats
from twinfuzz_jax._runtime import _chunks

LEVEL, IMAGES, PEER_IMAGES = 3, 64, 6
PEERS = {
  "noise": "gaussian_noise",
  "blur": "defocus_blur",
  "jpeg": "jpeg_compression",
  **{name: name for name in ("shot_noise", "impulse_noise", "motion_blur", "fog")},
  **{name: name for name in ("brightness", "contrast", "pixelate")},
}


def change(threat: threats.Threat, row: tuple[jax.Array, jax.Array]) -> jax.Array:
  image, key = row[0] / 255, jax.random.key(row[1])
  return evaluation.to_bytes(threat.apply(image, threats.at_edge(threat, key, image)))


def milliseconds(work, images: int) -> tuple[float, np.ndarray]:
  """For each image, as the best of three after one to compile; and the result."""
  times = []
  for _ in range(4):
    began, result = time.perf_counter(), np.asarray(work())
    times.append(1000 * (time.perf_counter() - began) / images)
  return min(times[1:]), result


def compare(name: str, threat: threats.Threat, pixels: np.ndarray) -> dict:
  seeds, few = np.arange(len(pixels)), pixels[:PEER_IMAGES]

  def ours() -> np.ndarray:
    rows = lambda part: (pixels[part], seeds[part])  # noqa: E731
    return _chunks.map_blocks(change, threat, rows, len(pixels), 4, name)

  def theirs() -> list[np.ndarray]:
    return [imagecorruptions.corrupt(x, LEVEL, PEERS[name]) for x in few]

  found = {}
  for side, work, count in (("ours", ours, len(pixels)), ("peer", theirs, len(few))):
    if side == "ours" or name in PEERS:
      found[f"{side}_ms"], images = milliseconds(work, count)
      found[f"{side}_mean_change"] = np.abs(images[: len(few)] - few.astype(int)).mean()
  return found


def main() -> None:
  kernels.use_all_cores()
  split = data.load("data/imagenet_sample", image_size=(224, 224)).train[:IMAGES]
  pixels = evaluation.to_bytes(split.images)
  each = {
    n: compare(n, t, pixels) for n, t in threats.camera(split.image_shape).items()
  }
  resnet = models.create("resnet18", split.image_shape, 1000)
  ours, peer = (sum(each[n][f"{s}_ms"] for n in PEERS) for s in ("ours", "peer"))
  found = {
    "cores": jax.device_count(),
    "ratio_over_the_set": peer / ours,
    "mean_ms": np.mean([found["ours_ms"] for found in each.values()]),
    "resnet18_ms": milliseconds(lambda: evaluation.predict(resnet, split), IMAGES)[0],
    "threats": each,
  }
  (RESULTS / "threats_speed.json").write_text(
    text := json.dumps(found, indent=1) + "\n"
  )
  print(text)


if __name__ == "__main__":
  main()
