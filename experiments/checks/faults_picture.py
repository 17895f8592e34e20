"""Draws the README's picture: faults that a scan finds in a pretrained ResNet-18.

python -m experiments.checks.faults_picture runs/photos

It needs the extras `hub` and `test`. scikit-image brings the photographs.
"""

import csv
import pathlib
import sys

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFont

from twinfuzz_jax import cli, data, models

MODEL = "hf:timm/resnet18.a1_in1k"
PICTURE = pathlib.Path(__file__).parents[2] / "docs/faults.jpg"
PHOTOS = ("chelsea", "coffee", "rocket", "astronaut", "camera")
SHOWN = (("coffee.png", "pixelate"), ("camera.png", "motion_blur"))
SIDE, GAP, CAPTION = 224, 8, 46


def scan(folder: pathlib.Path) -> None:
  (photos := folder / "photos").mkdir(parents=True, exist_ok=True)
  for name in PHOTOS:
    Image.fromarray(getattr(skimage.data, name)()).save(photos / f"{name}.png")
  flags = [
    f"--model={MODEL}",
    f"--dataset={photos}",
    "--threats=camera",
  ]
  assert cli.main(["scan", *flags, f"--workdir={folder}/scan"]) == 0


def panels(folder: pathlib.Path) -> list[tuple[np.ndarray, str, str, str]]:
  """Each image with its class, a caption and a colour: a clean one, then its fault."""
  with (folder / "scan/breaking_points.csv").open(encoding="utf-8") as file:
    rows = {(row["source"], row["threat"]): row for row in csv.DictReader(file)}
  faults = np.load(folder / "scan/breaking_points.npz")["images"]
  as_scanned = {"image_size": (SIDE, SIDE), "resize": models.load(MODEL).resize}
  clean = data.load(folder / "photos", **as_scanned).whole.stored
  found = []
  for row in map(rows.get, SHOWN):
    origin = clean.pixels[list(clean.names).index(row["source"])]
    found.append((origin, row["label"], "as it is", "#1a7f52"))
    found.append(
      (faults[int(row["case"])], row["prediction"], row["change"], "#c0392b")
    )
  return found


def draw(folder: pathlib.Path) -> None:
  shown = panels(folder)
  sheet = Image.new("RGB", (len(shown) * (SIDE + GAP) - GAP, SIDE + CAPTION), "white")
  pen = ImageDraw.Draw(sheet)
  for i, (image, answer, caption, colour) in enumerate(shown):
    left = i * (SIDE + GAP)
    sheet.paste(Image.fromarray(image), (left, 0))
    pen.text((left + 4, SIDE + 3), answer, colour, ImageFont.load_default(18))
    pen.text((left + 4, SIDE + 26), caption, "#555555", ImageFont.load_default(14))
  sheet.save(PICTURE, quality=92)


if __name__ == "__main__":
  scan(folder := pathlib.Path(sys.argv[1]))
  draw(folder)
