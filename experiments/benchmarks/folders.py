"""Times the first and second opening of picture folders, and their peak memory.

    python -m experiments.benchmarks.folders --counts=1000,10000

Each opening runs in a fresh process on synthetic JPEG files of mixed sizes, and
prints one line of JSON. Times leave out imports. Needs Linux or macOS.
"""

import concurrent.futures
import io
import json
import multiprocessing
import os
import pathlib
import resource
import sys
import tempfile
import time

import numpy as np
from absl import app, flags
from PIL import Image

from twinfuzz_jax import data

_COUNTS = flags.DEFINE_list("counts", ["1000", "10000"], "Pictures in each folder.")
_IMAGE_SIZE = flags.DEFINE_integer("image_size", 224, "The side to decode to.")


def write_folder(folder: pathlib.Path, count: int) -> None:
  rng = np.random.default_rng(0)
  files = []
  for sides in rng.integers(256, 400, (50, 2)).tolist():
    blobs = Image.fromarray(rng.integers(0, 256, (24, 24, 3), np.uint8))
    stream = io.BytesIO()
    blobs.resize(sides).save(stream, "JPEG", quality=90)
    files.append(stream.getvalue())
  for i in range(count):
    path = folder / f"class{i % 10}" / f"{i}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(files[i % len(files)])


def measure(folder: pathlib.Path, side: int) -> dict[str, float]:
  wall, cpu = time.perf_counter(), time.process_time()
  data.load(folder, image_size=(side, side)).train.fingerprint()
  peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
  return {
    "seconds": round(time.perf_counter() - wall, 3),
    "cpu_seconds": round(time.process_time() - cpu, 3),
    "peak_mib": round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1),
  }


def main(_: list[str]) -> None:
  side, context = _IMAGE_SIZE.value, multiprocessing.get_context("spawn")
  for count in map(int, _COUNTS.value):
    with tempfile.TemporaryDirectory() as scratch:
      os.environ["TWINFUZZ_CACHE"] = os.path.join(scratch, "cache")
      folder = pathlib.Path(scratch, "pictures")
      write_folder(folder, count)
      row = {"pictures": count, "decoded_mib": round(count * side**2 * 3 / 2**20)}
      openings = {}
      for opening in ("first", "again"):
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
          openings[opening] = process.submit(measure, folder, side).result()
      print(json.dumps(row | openings), flush=True)


if __name__ == "__main__":
  app.run(main)
