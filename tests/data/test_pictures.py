"""Picture files as people save them, their resizing, and the cache."""

import os
import shutil
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from twinfuzz_jax import InputError, data
from twinfuzz_jax.data._pictures import _cache, _decode

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (6, 9, 3), np.uint8)
GREY = COLOUR[..., 0]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
  monkeypatch.setenv("TWINFUZZ_CACHE", str(tmp_path / "cache"))
  return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
  (tmp_path / "set").mkdir()
  return tmp_path / "set"


def fill(folder, image, suffix=".png", count=3, **options):
  image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
  for i in range(count):
    image.save(folder / f"{i}{suffix}", **options)
  return folder


def pixels(folder, **settings):
  return data.load(folder, **settings).whole.stored.pixels


@pytest.mark.parametrize("suffix", [".PNG", ".bmp", ".Tiff", ".ppm", ".webp"])
def test_lossless_formats_give_the_pixels(folder, suffix):
  np.testing.assert_array_equal(
    pixels(fill(folder, COLOUR, suffix, lossless=True))[0], COLOUR
  )


# How a camera stores an upright scene under each EXIF orientation.
STORED_AS = {
  1: lambda a: a,
  2: np.fliplr,
  3: lambda a: a[::-1, ::-1],
  4: np.flipud,
  5: lambda a: a.swapaxes(0, 1),
  6: np.rot90,
  7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
  8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_exif_rotation_is_applied(folder, suffix):
  scene = np.kron(GREY[:2, :3], np.ones((8, 8), np.uint8))  # Flat JPEG blocks.
  for orientation, store in STORED_AS.items():
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100} if suffix == ".jpg" else {}
    Image.fromarray(store(scene)).save(
      folder / f"{orientation}{suffix}", exif=exif, **options
    )
  np.testing.assert_allclose(pixels(folder)[..., 0], [scene] * 8, atol=suffix == ".jpg")


@pytest.mark.parametrize(
  ("values", "suffix"),
  [
    (GREY * np.uint16(257), ".png"),
    (GREY * np.uint16(257), ".pgm"),
    ((GREY * np.uint16(257)).astype(">u2"), ".tif"),
    (GREY / np.float32(255), ".tif"),
  ],
  ids=["png", "pgm", "big-endian", "float"],
)
@pytest.mark.parametrize("channels", [None, 3])
def test_deep_grey_is_scaled_not_clipped(folder, values, suffix, channels):
  got = pixels(fill(folder, values, suffix), channels=channels)[0]
  np.testing.assert_array_equal(got, np.stack([GREY] * (channels or 1), -1))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
  "ink", [255 - GREY, (255 - GREY) * np.uint16(257), 1 - GREY / np.float32(255)]
)
def test_a_tiff_whose_white_is_zero_is_no_negative(folder, ink, compression):
  path = fill(folder, GREY, ".tif") / "0.tif"
  tifffile.imwrite(path, ink, photometric="miniswhite", compression=compression)
  np.testing.assert_array_equal(pixels(folder)[0, ..., 0], GREY)


def test_twelve_bits_reach_white(folder):
  values = np.rint(GREY[:, :8] / 255 * 4095).astype(int)
  bits = (values[..., None] >> np.arange(11, -1, -1)) & 1
  path = fill(folder, GREY[:, :8], ".tif") / "0.tif"
  tifffile.imwrite(path, np.packbits(bits.reshape(6, -1), axis=1), metadata=None)
  with tifffile.TiffFile(path, mode="r+") as file:
    file.pages[0].tags["ImageWidth"].overwrite(8)
    file.pages[0].tags["BitsPerSample"].overwrite(12)
  np.testing.assert_array_equal(pixels(folder)[0, ..., 0], GREY[:, :8])


@pytest.mark.parametrize(
  ("values", "options"),
  [
    (GREY.astype(np.int8), {}),
    (np.uint16([GREY] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
    (np.uint8([GREY] * 2), {"extrasamples": [2], "planarconfig": "separate"}),
  ],
)
def test_a_tiff_that_pillow_misreads_is_refused(folder, values, options):
  tifffile.imwrite(fill(folder, GREY, ".tif") / "0.tif", values, **options)
  with pytest.raises(InputError, match=r"0\.tif is a TIFF.*Save it as PNG"):
    data.load(folder)


def png_bytes(width, height, depth, content):
  def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

  header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
  parts = (header, b"IDAT" + zlib.compress(content), b"IEND")
  return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def test_sixteen_bit_colour(folder):
  rows = (COLOUR * np.uint16(257)).astype(">u2")
  content = b"".join(b"\0" + row.tobytes() for row in rows)
  (fill(folder, COLOUR) / "0.png").write_bytes(png_bytes(9, 6, 16, content))
  np.testing.assert_array_equal(pixels(folder)[0], COLOUR)


@pytest.mark.parametrize("values", [GREY / np.float32(50) - 2, GREY.astype(np.int32)])
def test_a_picture_without_a_known_white_is_refused(folder, values):
  with pytest.raises(InputError, match=r"0\.tif holds .* from .* black and white"):
    data.load(fill(folder, values, ".tif"))


def paletted(colours):
  image = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
  image.putpalette(colours.tobytes())
  return image


def test_mixed_modes_give_the_clean_pixels(folder):
  paletted(COLOUR).save(folder / "0.png")
  paletted(COLOUR).save(folder / "1.gif")
  Image.fromarray(COLOUR).convert("RGBA").save(folder / "2.png")
  inks = np.dstack([255 - COLOUR, 0 * GREY])
  Image.frombytes("CMYK", (9, 6), inks.tobytes()).save(folder / "3.tif")
  Image.fromarray(GREY).save(folder / "4.png")
  Image.fromarray(GREY > 127).save(folder / "5.png")
  expected = [*[COLOUR] * 4, np.dstack([GREY] * 3), np.dstack([(GREY > 127) * 255] * 3)]
  np.testing.assert_array_equal(pixels(folder), expected)


def test_a_cmyk_jpeg_is_not_inverted(folder):
  fill(folder, Image.new("CMYK", (8, 8), (255, 55, 0, 0)), ".jpg", quality=100)
  np.testing.assert_allclose(pixels(folder)[0, 0, 0], [0, 200, 255], atol=2)


def test_a_grey_palette_stays_grey(folder):
  got = pixels(fill(folder, paletted(np.dstack([GREY] * 3))))
  np.testing.assert_array_equal(got[0], GREY[..., None])


def test_transparency_lies_on_white(folder):
  alpha = COLOUR[..., 1:2]
  Image.fromarray(np.dstack([COLOUR, alpha])).save(folder / "0.png")
  Image.fromarray(np.dstack([GREY, alpha])).save(folder / "1.png")
  paletted(COLOUR).save(folder / "2.png", transparency=0)
  Image.fromarray(COLOUR).save(
    folder / "3.png", transparency=tuple(COLOUR[0, 0].tolist())
  )
  got, cover = pixels(folder), alpha / 255
  for image, plain in zip(got, (COLOUR, np.dstack([GREY] * 3)), strict=False):
    np.testing.assert_allclose(image, plain * cover + 255 * (1 - cover), atol=1)
  keyed = COLOUR.copy()
  keyed[0, 0] = 255
  np.testing.assert_array_equal(got[2:], [keyed, keyed])


def test_colour_becomes_luma_for_a_grey_model(folder):
  got = pixels(fill(folder, COLOUR), channels=1)[0, ..., 0]
  np.testing.assert_allclose(got, COLOUR @ [0.299, 0.587, 0.114], atol=0.51)
  with pytest.raises(InputError, match="4 channels"):
    data.load(folder, channels=4)


@pytest.mark.parametrize(
  "damage",
  [
    lambda b: b[: len(b) // 2],
    lambda b: b"",
    lambda b: b"<html>403</html>",
    lambda b: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 6\n",
  ],
  ids=["truncated", "empty", "web page", "postscript"],
)
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_broken_picture_is_named_and_nothing_is_cached(folder, cache, damage, suffix):
  path = fill(folder, np.tile(COLOUR, (9, 9, 1)), suffix) / f"1{suffix}"
  path.write_bytes(damage(path.read_bytes()))
  with pytest.raises(InputError, match=rf"set.1\{suffix}.*Replace or remove it"):
    data.load(folder)
  assert not list(cache.rglob("pixels"))


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(folder, side):
  (fill(folder, COLOUR) / "2.png").write_bytes(png_bytes(side, side, 8, b""))
  with pytest.raises(InputError, match=r"2\.png is over the limit of 150,000,000"):
    data.load(folder, image_size=(4, 4))


def test_sizes_past_the_limits_are_refused(folder, monkeypatch):
  fill(folder, np.zeros((1, 20_000), np.uint8))
  with pytest.raises(InputError, match="`resize='stretch'`"):
    data.load(folder, image_size=(224, 224))
  assert pixels(folder, image_size=(224, 224), resize="stretch").shape[1] == 224
  for size in [(0, 4), (4,), (10**5, 10**5), (2.5, 4)]:
    with pytest.raises(InputError, match="`image_size=` must be"):
      data.load(folder, image_size=size)
  with pytest.raises(InputError, match="3 channels, and `channels=` for 1"):
    data.load(folder, image_size=(4, 4, 3), channels=1)
  usage = shutil.disk_usage(folder)._replace(free=100)
  monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
  with pytest.raises(InputError, match=r"free.*TWINFUZZ_CACHE"):
    data.load(folder)
  monkeypatch.setattr(_cache, "MAX_DECODED", 100)
  with pytest.raises(InputError, match=r"over the limit.*`image_size=`"):
    data.load(folder)


@pytest.mark.parametrize(("sides", "side"), [((10, 14, 40), 14), ((9, 300, 400), 224)])
def test_mixed_sizes_become_squares_of_the_median_shorter_side(folder, sides, side):
  for height in sides:
    Image.new("L", (height + 5, height)).save(folder / f"{height}.png")
  assert pixels(folder).shape == (3, side, side, 1)


def test_crop_keeps_the_centre_and_stretch_keeps_all(folder):
  fill(folder, COLOUR[:, :8])
  np.testing.assert_array_equal(pixels(folder, image_size=(6, 6))[0], COLOUR[:, 1:7])
  np.testing.assert_array_equal(pixels(folder, image_size=(2, 8))[0], COLOUR[2:4, :8])
  half = data.Resize(crop_fraction=1 / 3)
  got = pixels(folder, image_size=(2, 2), resize=half)
  np.testing.assert_array_equal(got[0], COLOUR[2:4, 3:5])
  assert pixels(folder, resize=half).shape == (3, 6, 8, 3)
  fill(folder, np.tile(np.arange(0, 160, 10, np.uint8), (4, 1)))
  got = pixels(folder, image_size=(4, 8), resize=data.Resize("stretch"))
  np.testing.assert_array_equal(got[0, 0, 1:-1, 0], np.arange(25, 140, 20))


# The scaled sizes and corners are what timm 1.0.32's evaluation transform gives.
@pytest.mark.parametrize(
  ("source", "size", "fraction", "method", "scaled", "corner"),
  [
    ((50, 77), (32, 32), 1.0, "bilinear", (32, 49), (0, 8)),
    ((91, 40), (32, 32), 0.875, "bilinear", (81, 36), (24, 2)),
    ((21, 34), (32, 32), 0.95, "bicubic", (33, 53), (0, 10)),
    ((50, 77), (24, 40), 0.875, "bicubic", (29, 45), (2, 2)),
    ((33, 90), (24, 40), 1.0, "bilinear", (24, 65), (0, 12)),
  ],
)
def test_crop_rounds_as_timm_does(
  folder, source, size, fraction, method, scaled, corner
):
  image = Image.fromarray(RNG.integers(0, 256, (*source, 3), np.uint8))
  whole = np.asarray(image.resize(scaled[::-1], Image.Resampling[method.upper()]))
  resize = data.Resize("crop", fraction, method)
  got = pixels(fill(folder, image), image_size=size, resize=resize)[0]
  np.testing.assert_array_equal(
    got, whole[corner[0] :, corner[1] :][: size[0], : size[1]]
  )


@pytest.mark.parametrize(("image", "channels"), [(COLOUR, 3), (COLOUR, 1), (GREY, 3)])
@pytest.mark.parametrize("floats", [False, True])
def test_arrays_resize_as_their_pictures_do(folder, image, channels, floats):
  archive = folder.with_suffix(".npz")
  np.savez(archive, x=np.stack([image / 255 if floats else image] * 3))
  settings = {"image_size": (4, 5), "channels": channels}
  got = data.load(archive, **settings).whole.images
  expected = data.load(fill(folder, image), **settings).whole.images
  np.testing.assert_allclose(got, expected, atol=floats * 1.5 / 255)
  assert data.load(archive, channels=channels).whole.stored.pixels[0].size == image.size


def test_reopening_neither_decodes_nor_hashes(folder, monkeypatch):
  expected = data.from_arrays(np.stack([COLOUR] * 3)).source
  assert data.load(fill(folder, COLOUR)).whole.source == expected
  monkeypatch.delattr(_decode, "_opened")
  monkeypatch.delattr(data._dataset, "blocks")
  again = data.load(folder).whole
  assert isinstance(again.stored.pixels, np.memmap) and again.source == expected


def test_the_cache_follows_the_files(folder, cache):
  path = fill(folder, COLOUR, ".bmp") / "1.bmp"
  before, times = pixels(folder), path.stat()
  Image.fromarray(255 - COLOUR).save(path)
  os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # As `cp -p` does.
  np.testing.assert_array_equal(pixels(folder)[1], 255 - COLOUR)
  np.testing.assert_array_equal(before[1], COLOUR)
  assert len(pixels(fill(folder, COLOUR, count=1))) == 4
  assert len(list(cache.rglob("pixels"))) == 1


@pytest.mark.parametrize("name", ["pixels", "digest", "survey.npz"])
def test_a_damaged_cache_is_rebuilt(folder, cache, name):
  source = data.load(fill(folder, COLOUR)).whole.source
  os.truncate(next(cache.rglob(name)), 5)
  whole = data.load(folder).whole
  assert whole.source == source
  np.testing.assert_array_equal(whole.stored.pixels, [COLOUR] * 3)


def numbered(folder, count=20):
  for i in range(count):
    Image.fromarray(COLOUR + np.uint8(i)).save(folder / f"{i:02}.png")
  return folder


def test_on_demand_decodes_each_picture_that_is_used_once(folder, monkeypatch):
  eager, decode, seen = data.load(numbered(folder)), _decode.decode, []

  def counted(picture, **settings):
    seen.append(int(picture.name[-6:-4]))
    return decode(picture, **settings)

  monkeypatch.setattr(_decode, "decode", counted)
  few = data.load(folder, train_size=3, test_size=2, on_demand=True)
  np.testing.assert_array_equal(few.train.images, eager.train.images[:3])
  np.testing.assert_array_equal(few.test.images, eager.test.images[:2])
  assert sorted(seen) == sorted({*few.train.indices, *few.test.indices, 0, 1})
  np.testing.assert_array_equal(
    few.train.at_stored([19]).images, eager.whole.images[19:]
  )
  every = data.load(folder, on_demand=True)
  np.testing.assert_array_equal(every.whole.images, eager.whole.images)
  assert sorted(seen) == list(range(20))
  assert every.train.first(3).fingerprint() == few.train.fingerprint()
  assert few.train.as_named_in([eager.train.source]).source == eager.train.source
  assert eager.train.as_named_in([few.train.source]).source == few.train.source


def test_the_hash_of_files_changes_when_the_pixels_do(folder):
  def source(where=folder, **settings):
    return data.load(where, test_size=1, on_demand=True, **settings).test.source

  first = source(numbered(folder))
  assert source(shutil.copytree(folder, folder.with_name("copy"))) == first
  assert source(image_size=(6, 9), resize="stretch") == first
  others = [source(image_size=(4, 4), resize=way) for way in ("crop", "stretch")]
  others.append(source(channels=1))
  Image.fromarray(255 - COLOUR).save(folder / "19.png")
  assert len({first, source(), *others}) == 5


# The hashes are release 0.2.0's, which work directories hold.
@pytest.mark.parametrize(
  ("size", "resize", "before", "is_kept"),
  [
    ((6, 9), ("stretch",), "025c18947af270b5", True),
    ((4, 4), ("stretch",), "b4be6978a8eb3bae", True),
    ((4, 4), ("crop", 0.5), "39027ae3c2a4e376", True),
    (
      (4, 4),
      ("crop", 0.5, "bilinear", "down"),
      "39027ae3c2a4e376",
      True,
    ),  # The margins are whole.
    ((4, 4), ("stretch", 0.5), "39027ae3c2a4e376", False),
    ((4, 4), ("stretch", 0.5), "b4be6978a8eb3bae", False),
    ((4, 4), ("crop", 0.8), "2b2df1c62e273cb6", True),
    ((4, 4), ("crop", 0.8, "bilinear", "down"), "2b2df1c62e273cb6", False),
    ((6, 9), ("crop", 0.5), "09fbac3ff08b8055", True),
    ((6, 9), ("crop", 0.5, "lanczos"), "09fbac3ff08b8055", False),
  ],
)
def test_the_hash_of_files_is_kept_where_the_pixels_are(
  folder, size, resize, before, is_kept
):
  for i in range(3):
    (folder / f"{i}.pgm").write_bytes(b"P5 9 6 255 " + bytes(range(i, i + 54)))
  read = data.load(folder, image_size=size, resize=data.Resize(*resize), on_demand=True)
  assert (read.whole.source == f"files-{before}") == is_kept


def test_a_tiff_that_was_misread_has_a_new_hash(folder, monkeypatch):
  path = fill(folder, GREY, ".tif") / "0.tif"
  tifffile.imwrite(path, np.uint16(GREY), photometric="miniswhite")
  today = data.load(folder, on_demand=True).whole
  monkeypatch.setattr(_cache, "VERSION", 1)
  monkeypatch.setattr(_decode, "_tiff_range", lambda *_: None)
  before = data.load(folder, on_demand=True).whole
  assert before.source != today.source
  assert before.images[0].max() < 0.01 and today.images[0].min() > 0.99


def test_decoding_on_demand_outlives_the_cache(folder, cache):
  whole = data.load(numbered(folder), test_size=1, on_demand=True).whole
  shutil.rmtree(cache)
  np.testing.assert_allclose(
    255 * whole.at_stored([7]).images[0], COLOUR + np.uint8(7), 1e-6
  )


def test_two_runs_may_fill_one_entry_at_once():
  def read(folder):
    return (folder / "value").read_text()

  def write(folder):
    _cache.entry("slot", "state", lambda f: (f / "value").write_text("quick"), read)
    (folder / "value").write_text("slow")

  assert _cache.entry("slot", "state", write, read) == "quick"


def test_where_the_cache_lies(folder, tmp_path, monkeypatch):
  monkeypatch.setenv("TWINFUZZ_CACHE", str(fill(folder, COLOUR) / "0.png"))
  with pytest.raises(InputError, match=r"Cannot write the cache.*TWINFUZZ_CACHE"):
    data.load(folder)
  monkeypatch.delenv("TWINFUZZ_CACHE")
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
  data.load(folder)
  assert list((tmp_path / "xdg/twinfuzz_jax").rglob("pixels"))


def test_decoding_holds_a_fraction_of_the_pixels(folder):
  fill(folder, COLOUR, count=200)
  tracemalloc.start()
  try:
    size = pixels(folder, image_size=(512, 512)).nbytes
    assert tracemalloc.get_traced_memory()[1] < size / 4
  finally:
    tracemalloc.stop()
