"""The gallery: picks a few finds as they stream by, and draws them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from twinfuzz_jax import data, fuzzing
from twinfuzz_jax.report._html import Markup, tag

_SIZE = 12
_LARGEST_EXACT = 128  # Pixels a side.
_COLUMNS = ("images", "labels", "predictions", "origin_predictions", "origins")
_SHOWN = (*_COLUMNS, "distance", "ssim")


class Picker:
  """Keeps the first finds of distinct origins: new faults and new class pairs first."""

  def __init__(self, split: data.Split) -> None:
    self._split = split
    self._kept: dict[str, np.ndarray] = {}

  def add(self, cases: fuzzing.Cases) -> None:
    arrays = cases.arrays()
    rows = self._best(arrays)
    new = {name: arrays[name][rows] for name in _SHOWN}
    both = {k: np.concatenate([self._kept.get(k, v[:0]), v]) for k, v in new.items()}
    rows = self._best(both)
    self._kept = {name: column[rows] for name, column in both.items()}

  @staticmethod
  def _best(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    labels, predictions = arrays["labels"].astype(np.int64), arrays["predictions"]
    fault = predictions != labels
    tier = 2 - fault - (fault & (arrays["origin_predictions"] == labels))
    rows = np.argsort(tier, kind="stable")
    rows = rows[np.sort(np.unique(arrays["origins"][rows], return_index=True)[1])]
    repeated = np.ones(len(rows), bool)
    repeated[np.unique((labels << 32 | predictions)[rows], return_index=True)[1]] = (
      False
    )
    return rows[np.lexsort((repeated, tier[rows]))[:_SIZE]]

  def arrays(self) -> dict[str, np.ndarray]:
    origins, files = self._kept["origins"], self._split.stored.names
    sources = [f"image {i}" if files is None else files[i] for i in origins]
    clean = self._split.at_stored(origins).images
    return self._kept | {"clean": clean, "sources": np.array(sources, str)}


def image(pixels: np.ndarray, title: str) -> Markup:
  """From floats or bytes. Large ones are compressed, so that the page can be sent."""
  if pixels.dtype != np.uint8:
    pixels = np.round(np.clip(pixels, 0, 1) * 255).astype(np.uint8)
  kind, encoded = "webp" if max(pixels.shape) > _LARGEST_EXACT else "png", io.BytesIO()
  made = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
  made.save(encoded, kind, quality=92)
  source = f"data:image/{kind};base64," + base64.b64encode(encoded.getvalue()).decode()
  return tag("img", src=source, alt=title)


def picture(pixels: np.ndarray, caption: str) -> Markup:
  return tag("div", image(pixels, caption), tag("small", caption))


def source_name(source: str) -> str:
  """A file's name as it is, and a stored row as such."""
  return f"image {source}" if source.isdigit() else source


def render(
  finds: Mapping[str, np.ndarray], class_names: Sequence[str], *, certain: bool
) -> Markup:
  cards = []
  for i in range(len(finds["labels"])):
    find: dict[str, Any] = {name: column[i] for name, column in finds.items()}
    difference = find["images"] - find["clean"]
    gain = 0.5 / (np.abs(difference).max() or 0.5)
    label, predicted = (class_names[find[k]] for k in ("labels", "predictions"))
    if find["predictions"] == find["labels"]:
      title = [tag("b", label), ", classified correctly"]
    else:
      title = [tag("b", label), " taken for ", tag("b", predicted, class_="wrong")]
      if find["origin_predictions"] != find["labels"]:
        title.append(" (the origin is misclassified too)")
    if not certain:
      title.insert(0, "presumably ")
    pictures = (
      picture(find["clean"], "origin"),
      picture(find["images"], "find"),
      picture(0.5 + gain * difference, f"difference \N{MULTIPLICATION SIGN}{gain:.2g}"),
    )
    facts = (
      f"{find['sources']}, distance {find['distance']:.3g}, SSIM {find['ssim']:.2f}"
    )
    caption = tag("figcaption", title, tag("small", facts))
    cards.append(tag("figure", tag("div", pictures, class_="trio"), caption))
  return tag("div", cards, class_="gallery")
