"""Turns one picture, however it was saved, into pixels of a given shape."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from twinfuzz_jax import _errors, _resize
from twinfuzz_jax.data import _dataset

MAX_PIXELS = 150_000_000
SUFFIXES = (
  *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
  *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow goes by content, not suffix, and would hand PostScript to an interpreter.
Image.init()
_FORMATS: list[str] = [
  name
  for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
  if name in Image.OPEN
]
_ORIENTATION = 0x0112
_TURNS = {
  2: Image.Transpose.FLIP_LEFT_RIGHT,
  3: Image.Transpose.ROTATE_180,
  4: Image.Transpose.FLIP_TOP_BOTTOM,
  5: Image.Transpose.TRANSPOSE,
  6: Image.Transpose.ROTATE_270,
  7: Image.Transpose.TRANSVERSE,
  8: Image.Transpose.ROTATE_90,
}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Shape = tuple[int, ...]  # Height, width, channels.


class Picture(NamedTuple):
  """An encoded picture."""

  name: str  # Its path, unless `content` is given.
  label: int  # Negative if it has none.
  content: bytes | None = None


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
  name, _, content = picture
  with _errors.reading(name, "Replace or remove it."):
    try:
      # Given a path, Pillow maps the file, and then garbles a rotated TIFF.
      with (
        open(name, "rb") if content is None else io.BytesIO(content) as stream,
        Image.open(stream, formats=_FORMATS) as image,
      ):
        if image.width * image.height > MAX_PIXELS:
          raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
      raise _errors.InputError(
        f"{picture.name} is over the limit of {MAX_PIXELS:,} pixels per image. Scale "
        "it down, or remove it."
      ) from error
    except Image.UnidentifiedImageError as error:
      raise ValueError("not a picture") from error
    except (SyntaxError, RuntimeError) as error:  # From broken PNG and AVIF files.
      raise ValueError(str(error)) from error


def measure(picture: Picture) -> Shape:
  """A picture's upright shape, then the `_cache.VERSION` that first read it rightly."""
  with _opened(picture) as image:
    version = 2 if _tiff_range(image, picture.name) else 1
    grey = Image.getmodebase(image.mode) == "L"
    if image.mode in ("P", "PA"):
      colours = np.reshape(image.getpalette() or [], (-1, 3))
      grey = bool((colours == colours[:, :1]).all())
    width, height = image.size
    if width != height and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
      # Pillow itself turns a TIFF, as it loads.
      turned = image.format == "TIFF"
      width, height = image.copy().size if turned else (height, width)
    return height, width, 1 if grey else 3, version


def decode(picture: Picture, shape: Shape, resize: _resize.Resize) -> np.ndarray:
  """A picture as uint8 of `shape`: upright, and on white where transparent."""
  with _opened(picture) as image:
    image.load()
    # Not `exif_transpose`, which also rewrites the tags and fails on odd ones.
    turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    plain = _eight_bits(image, picture.name)
    plain = plain if turn is None else plain.transpose(turn)
    if plain.has_transparency_data:
      white = Image.new("RGBA", plain.size, "white")
      plain = Image.alpha_composite(white, plain.convert("RGBA"))
    plain = plain.convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(_fit(plain, shape, resize, picture.name)).reshape(shape)


def _tiff_range(image: Image.Image, name: str) -> tuple[int, int] | None:
  """A TIFF's black and white, where Pillow leaves them other than its mode's usual."""
  tags = image.tag_v2.named() if hasattr(image, "tag_v2") else {}
  bits, raw = max(tags.get("BitsPerSample", [1])), tags.get("Compression", 1) == 1
  planes = tags.get("PlanarConfiguration") == 2 and len(image.getbands()) > 1
  signed = image.mode == "L" and 2 in tags.get("SampleFormat", ())
  if signed or (planes and (image.mode == "LA" or (bits > 8 and raw))):
    raise _errors.InputError(f"{name} is a TIFF that Pillow misreads. Save it as PNG.")
  if image.mode[0] in "IF" and tags.get("PhotometricInterpretation") == 0:
    return 1 if image.mode == "F" else 65535, 0
  return (0, 4095) if bits == 12 else None


def _eight_bits(image: Image.Image, name: str) -> Image.Image:
  """Scales deep grey images, which Pillow's own conversion would clip to white."""
  if image.mode[0] not in "IF":
    return image
  values = np.asarray(image)
  # Pillow widens 16-bit PGM files to 32 bits; true 32-bit integers have no white.
  sixteen = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
  white = 1 if image.mode == "F" else 65535 if sixteen else None
  if white is None or not (values.min() >= 0 and values.max() <= white):
    raise _errors.InputError(
      f"{name} holds {values.dtype} pixels from {values.min():.4g} to "
      f"{values.max():.4g}, so its black and white are unknown. Save it with unsigned "
      "8 or 16 bits, or as floats in [0, 1]."
    )
  black, white = _tiff_range(image, name) or (0, white)
  scale = np.float32(255 / (white - black))
  levels = np.rint((values - np.float32(black)) * scale).astype(np.uint8)
  if "transparency" in image.info:
    levels[values == image.info["transparency"]] = 255
  return Image.fromarray(levels)


def _fit(
  image: Image.Image, shape: Shape, resize: _resize.Resize, name: str
) -> Image.Image:
  size, (top, left) = _resize.plan(resize, image.size[::-1], shape)
  if math.prod(size) > MAX_PIXELS:
    raise _errors.InputError(
      f"{name} is {image.height} by {image.width} pixels; enlarged for cropping, it "
      f"is over the limit of {MAX_PIXELS:,}. Remove it, or pass `resize='stretch'`."
    )
  scaled = image.resize(size[::-1], Image.Resampling[resize.interpolation.upper()])
  return scaled.crop((left, top, left + shape[1], top + shape[0]))


def refit(pixels: np.ndarray, shape: Shape, resize: _resize.Resize) -> np.ndarray:
  """One `[H, W, C]` array at `shape`: uint8 as it came, all else as float32."""
  exact = pixels.dtype == np.uint8
  values = pixels if exact else _dataset.to_floats(pixels)
  if (values.shape[2], shape[2]) == (3, 1):
    grey = Image.fromarray(values).convert("L") if exact else values @ _LUMA
    values = np.asarray(grey)[..., None]
  planes = [Image.fromarray(plane) for plane in values.transpose(2, 0, 1)]
  if values.shape[:2] != shape[:2]:
    planes = [_fit(plane, shape, resize, "An image") for plane in planes]
  values = np.stack([np.asarray(plane) for plane in planes], -1)
  return np.broadcast_to(values if exact else values.clip(0, 1), shape)
