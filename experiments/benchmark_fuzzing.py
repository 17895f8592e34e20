"""Times the whole loop of `twinfuzz fuzz` in alternating pairs with PyTorch's.

Then one long run gives the peak memory and the cost of writing. Each measurement
is a process of its own; run it on a quiet Linux machine.

python experiments/benchmark_fuzzing.py --output=experiments/results/fuzzing_speed.json
"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

from absl import app, flags

DATASET = flags.DEFINE_string("dataset", "data/fashion_mnist", "28x28 grey images.")
TRAINED = flags.DEFINE_string("trained", None, "A work directory of `train` alone.")
PAIRS = flags.DEFINE_integer("pairs", 5, "Alternating pairs.")
LONG = flags.DEFINE_float("long_seconds", 60, "The length of the long run.")
OUTPUT = flags.DEFINE_string("output", None, "Where to write the JSON.")

PEER = pathlib.Path(__file__).with_name("torch_peer.py")
PEER_BATCH_SIZES = (64, 128, 256, 512, 1024)


def twinfuzz(command: str, workdir: pathlib.Path, *more: str) -> dict:
  """The command's results, with its peak memory and the time of its report."""
  arguments = [command, f"--workdir={workdir}", "--quiet", *more]
  process = subprocess.Popen(
    [sys.executable, "-m", "twinfuzz_jax", *arguments], stdout=subprocess.DEVNULL
  )
  _, status, usage = os.wait4(process.pid, 0)
  if status:
    raise SystemExit(f"twinfuzz {command} failed.")
  stages, report = (
    (workdir / n).stat().st_mtime for n in ("stages.json", "report.html")
  )
  extra = {"peak_bytes": usage.ru_maxrss * 1024, "report_seconds": report - stages}
  return json.loads((workdir / "results.json").read_text()) | extra


def peer(workdir: pathlib.Path, batch_size: int, seconds: float) -> float:
  arguments = map(str, (PEER, workdir, batch_size, seconds))
  return float(subprocess.check_output([sys.executable, *arguments]))


def long_run(results: dict) -> dict:
  fuzz = results["fuzz"]
  loop = fuzz["seconds"]
  stage = results["stages"]["fuzz"]["seconds"] + results["report_seconds"]
  writing = stage - loop - fuzz["seed_seconds"] - fuzz["compile_seconds"]
  return {
    **{name: fuzz[name] for name in ("mutations", "cases", "seconds")},
    "mutations_per_second": fuzz["mutations"] / fuzz["seconds"],
    "joining_over_loop": writing / loop,
    "peak_gigabytes": results["peak_bytes"] / 1e9,
  }


def main(_: list[str]) -> None:
  with tempfile.TemporaryDirectory() as scratch:
    root = pathlib.Path(scratch)
    trained = TRAINED.value or root / "trained"
    if not TRAINED.value:
      twinfuzz("train", trained, f"--dataset={DATASET.value}")
    twins = root / "twins"
    twinfuzz("fuzz", twins, f"--from={trained}")
    rates = {size: peer(twins, size, 2) for size in PEER_BATCH_SIZES}
    best = max(rates, key=rates.get)
    pairs = []
    for i in range(PAIRS.value):
      results = twinfuzz("fuzz", root / str(i), f"--from={trained}")
      ours = results["fuzz"]["mutations"] / results["fuzz"]["seconds"]
      pairs.append({"ours": ours, "torch": peer(twins, best, 3)})
      print(pairs[-1], file=sys.stderr)
    limit = f"--max_seconds={LONG.value}"
    long = twinfuzz("fuzz", root / "long", f"--from={trained}", limit)
  ratios = [pair["ours"] / pair["torch"] for pair in pairs]
  summary = {
    "date": time.strftime("%Y-%m-%d"),
    "versions": results["versions"],
    "median_ratio": statistics.median(ratios),
    "ratio_range": [min(ratios), max(ratios)],
    "mutations_per_second": pairs,
    "torch_by_batch_size": rates,
    "default_peak_gigabytes": results["peak_bytes"] / 1e9,
    "long_run": long_run(long),
  }
  print(text := json.dumps(summary, indent=1))
  if OUTPUT.value:
    pathlib.Path(OUTPUT.value).write_text(text + "\n")


if __name__ == "__main__":
  app.run(main)
