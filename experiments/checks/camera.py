"""MLPerf Tiny's ResNet before and after `harden --threats=camera`, in plain Keras.

python -m experiments.checks.camera runs/camera

It takes the work directory of configs/camera_mlperf.cfg. The test images are corrupted
by NumPy and Pillow alone: five kinds at level 3, regenerated after CIFAR-10-C, and five
kinds that hardening never saw.
"""

import io
import json
import os
import pathlib
import sys

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from PIL import Image, ImageFilter, ImageOps

from experiments import RESULTS


def saved_as(picture: Image.Image, kind: str, quality: int) -> Image.Image:
  picture.save(file := io.BytesIO(), kind, quality=quality)
  return Image.open(file)


def corrupted(pixels: np.ndarray) -> tuple[dict, dict]:
  rng, x = np.random.default_rng(0), pixels / 255
  mean = x.mean((1, 2), keepdims=True)

  def by_pillow(change) -> np.ndarray:
    return np.stack([np.asarray(change(Image.fromarray(p))) for p in pixels]) / 255

  def pixelate(picture: Image.Image) -> Image.Image:
    return picture.resize((27, 27), Image.BOX).resize((32, 32), Image.BOX)

  trained = {
    "noise": x + rng.normal(0, 0.08, x.shape),
    "shot_noise": rng.poisson(100 * x) / 100,
    "contrast": mean + 0.4 * (x - mean),
    "jpeg": by_pillow(lambda p: saved_as(p, "JPEG", 58)),
    "pixelate": by_pillow(pixelate),
  }
  unseen = {
    "speckle": x * rng.normal(1, 0.15, x.shape),
    "median_filter": by_pillow(lambda p: p.filter(ImageFilter.MedianFilter(3))),
    "posterise": by_pillow(lambda p: ImageOps.posterize(p, 3)),
    "webp": by_pillow(lambda p: saved_as(p, "WEBP", 30)),
    "scan_lines": x * np.resize([1, 0.85], 32)[:, None, None],
  }
  return trained, unseen


def scores(file: pathlib.Path, pixels: np.ndarray, labels: np.ndarray) -> dict:
  model = keras.saving.load_model(file, compile=False)

  def accuracy(x: np.ndarray) -> float:
    levels = np.round(255 * x.clip(0, 1)).astype(np.float32)
    return float(np.mean(model.predict(levels, 250, 0).argmax(1) == labels))

  found = {"clean": accuracy(pixels / 255)}
  for group, kinds in zip(("trained", "unseen"), corrupted(pixels), strict=True):
    each = {name: accuracy(x) for name, x in kinds.items()}
    found[group] = {"mean": float(np.mean([*each.values()]))} | each
  return found


def main(workdir: str) -> None:
  results = json.loads(pathlib.Path(workdir, "results.json").read_text())
  with np.load(results["config"]["dataset"]) as stored:
    test = stored["x_test"], stored["y_test"].ravel()
  (hardened,) = pathlib.Path(workdir).glob("models/hardened/model.h5")
  found = {
    "images": len(test[1]),
    "minutes": results["stages"]["hardened"]["seconds"] / 60,
    "epochs": results["config"]["harden_epochs"],
    "before": scores(pathlib.Path(results["config"]["model"]), *test),
    "after": scores(hardened, *test),
  }
  (RESULTS / "camera.json").write_text(text := json.dumps(found, indent=1) + "\n")
  print(text)


if __name__ == "__main__":
  main(*sys.argv[1:])
