"""Distinct images broken against time: `hunt` beside DLFuzz, FGSM and PGD-20.

python -m experiments.benchmarks.hunt runs/default_run-0

It takes the work directory of a default `twinfuzz run`, for its two LeNet-5s. The
fuzzers are `twinfuzz fuzz`, which writes its cases. The attacks are `attacks.run` on
every image, and write nothing. No time includes compilation.
"""

import argparse
import contextlib
import json
import math
import pathlib
import tempfile
import time

import numpy as np

from experiments import RESULTS
from twinfuzz_jax import attacks, cli, evaluation, kernels, store
from twinfuzz_jax.pipeline import commands, engine

KEPT = RESULTS / "hunt.json"
FASHION = {"dataset": "data/fashion_mnist", "eps": 0.1}
# Each subject's flags, and the seconds at which the methods are compared.
SUBJECTS = {
  "plain": (FASHION | {"model": "{}/models/vulnerable"}, 3),
  "hardened": (FASHION | {"model": "{}/models/hardened"}, 5),
  "mlperf_resnet": (
    {"model": "data/models/mlperf_resnet_cifar10.h5", "std": [1 / 255], "eps": 1 / 255}
    | {"dataset": "data/cifar10.npz", "train_size": 3000},
    3,
  ),
  "resnet18": (
    {"model": "hf:timm/resnet18.a1_in1k", "eps": 0.25 / 255}
    | {"dataset": "data/imagenet_sample", "train_size": 100},
    10,
  ),
}


def one_by_one(attack, model, split, budget, seconds=math.inf) -> tuple[list, set]:
  """(seconds, images broken) after each block, and the broken images' stored rows."""
  right, size = evaluation.predict(model, split) == split.labels, 32 * model.chunk_size
  attacks.run(
    attack, model, split.take(slice(1)), split.labels[:1], budget
  )  # Compiles.
  timeline, broken, began = [], set(), time.perf_counter()
  for start in range(0, len(split), size):
    part, rows = split[start : start + size], np.arange(len(split))[start:][:size]
    found = attacks.run(attack, model, part.images, part.labels, budget, ids=rows)
    broken.update(part.indices[found.success & right[rows]].tolist())
    timeline.append((round(time.perf_counter() - began, 3), len(broken)))
    if timeline[-1][0] >= seconds:
      break
  return timeline, broken


def fuzz(flags: dict, workdir: pathlib.Path) -> tuple[list, set, dict]:
  typed = commands.as_arguments(flags | {"workdir": workdir})
  with contextlib.redirect_stdout(None):
    assert cli.main(["fuzz", *typed, "--quiet"]) == 0
  run = store.read(workdir)
  stats, cases = run.results["fuzz"], run.cases()
  timeline = [(round(point[0], 3), point[-1]) for point in stats["timeline"]]
  return timeline, set(cases.origins[cases.new_faults].tolist()), stats


def measure(flags: dict, seconds: float, scratch: pathlib.Path) -> dict:
  job = commands.plan("fuzz", flags | {"fuzzer": "hunt"}, scratch / "plan").job
  inputs = (job.inputs.model, job.inputs.split("train"), job.methods.budget)
  lines, broken = {}, {}
  for attack in (attacks.fgsm(), attacks.pgd()):
    lines[attack.name], broken[attack.name] = one_by_one(attack, *inputs)
  limited = flags | {"fuzzer": "dlfuzz", "max_seconds": seconds}
  lines["dlfuzz"], *_ = fuzz(limited, scratch / "dlfuzz")
  lines["hunt"], ours, stats = fuzz(flags | {"fuzzer": "hunt"}, scratch / "hunt")

  def at(line: list, seconds: float) -> int:
    return round(np.interp(seconds, *np.transpose([(0, 0), *line])))

  def until(share: float) -> float | None:
    wanted = share * len(broken["pgd"])
    return next((t for t, count in lines["hunt"] if count >= wanted), None)

  return {
    "images": len(inputs[1]),
    "right_when_clean": stats["seeds"],
    "broken_by_seconds": {
      f"{t:g}": {name: at(line, t) for name, line in lines.items()}
      for t in (0.4 * seconds, seconds)
    },
    "at_the_end": {name: line[-1] for name, line in lines.items()},
    "seconds_to_pgds_count": {f"{share:.0%}": until(share) for share in (0.9, 0.99)},
    "share_of_pgds_own_images": len(ours & broken["pgd"]) / len(broken["pgd"]),
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("workdir")
  parser.add_argument("--subjects", default=",".join(SUBJECTS))
  arguments = parser.parse_args()
  kernels.use_all_cores()
  found = json.loads(KEPT.read_text()) if KEPT.exists() else {}
  found["versions"] = engine.versions()
  for name in arguments.subjects.split(","):
    flags, seconds = SUBJECTS[name]
    flags = flags | {"model": flags["model"].format(arguments.workdir)}
    with tempfile.TemporaryDirectory() as scratch:
      found[name] = measure(flags, seconds, pathlib.Path(scratch))
    print(name, found[name], flush=True)
    KEPT.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
