"""The fuzzing loop's time and memory as the corpus and the batch grow, and its profile.

python -m experiments.benchmarks.scale runs/harden_fashion_mnist-0

Each size runs in a process of its own, on a quiet Linux machine. The larger corpus
is Fashion-MNIST ten times over, and all seeds are made before the clock starts.
"""

import collections
import concurrent.futures
import itertools
import json
import multiprocessing
import pathlib
import re
import sys
import tempfile
import time

import jax
import numpy as np

from experiments import RESULTS
from twinfuzz_jax import cli, data, fuzzers, fuzzing, kernels, models, store

KEPT = RESULTS / "scale.json"
SIZES = [(60_000, 4**k) for k in range(4, 8)] + [(60_000, 2048), (600_000, 2048)]
KINDS = {"ffi_call": "C++ convolutions", "ynn_fusion|dot": "products and sums"}
KINDS |= {"all-|collective": "between devices", ".*(fusion|copy|wrapped)": "the rest"}


def campaign(
  workdir: str, seeds: int, batch_size: int, name: str = ""
) -> fuzzing.Campaign:
  kernels.use_all_cores()
  train = data.load("data/cifar10.npz" if name else "data/fashion_mnist").train
  subject, twin = (
    models.create(name, train.image_shape, 10)
    if name
    else models.load(f"{workdir}/models/{each}")
    for each in ("resistant", "vulnerable")
  )
  options = fuzzing.Options(num_cases=2**30, batch_size=batch_size, seed_attack=())
  inputs = (subject, train[np.arange(seeds) % len(train)], kernels.Budget(0.1), options)
  made = fuzzing.Campaign(fuzzers.twinfuzz(), *inputs, vulnerable=twin)
  made._seeds.draw(seeds, cycle=True)
  return made


def gigabytes(name: str) -> float:
  status = pathlib.Path("/proc/self/status").read_text()
  return int(re.search(rf"{name}:\s*(\d+)", status)[1]) * 1024 / 1e9


def measure(workdir: str, seeds: int, batch_size: int) -> dict:
  run, own = campaign(workdir, seeds, batch_size), 0.0
  for _ in itertools.takewhile(lambda _: run.stats.mutations < 2**16, run):
    own = max(own, gigabytes("RssAnon"))
  return {
    "seeds": run.stats.seeds,
    "batch_size": batch_size,
    "microseconds_per_mutation": 1e6 * run.stats.seconds / run.stats.mutations,
    "own_gigabytes": own,
    "peak_gigabytes": gigabytes("VmHWM"),  # With mapped pages, which can be evicted.
  }


def profile(*arguments: object) -> dict:
  """Each kind of operation's share of the devices' time."""
  steps, times = iter(campaign(*arguments)), collections.Counter()
  list(itertools.islice(steps, 3))
  with tempfile.TemporaryDirectory() as folder:
    with jax.profiler.trace(folder):
      list(itertools.islice(steps, 4))
    trace = jax.profiler.ProfileData.from_file(
      str(next(pathlib.Path(folder).rglob("*.pb")))
    )
  for event in (
    e for plane in trace.planes for line in plane.lines for e in line.events
  ):
    kind = next((v for k, v in KINDS.items() if re.match(k, event.name)), None)
    if kind and re.fullmatch(r"[\w.-]+", event.name):
      times[kind] += event.duration_ns
  return {kind: each / times.total() for kind, each in times.items()}


def long_run(workdir: str) -> dict:
  """The command itself for a minute, with its writing and its checkpoints."""
  from twinfuzz_jax.pipeline.engine import _checkpoints

  offer, saving = _checkpoints._Slot.offer, []

  def timed(*arguments: object) -> None:
    began = time.perf_counter()
    offer(*arguments)
    saving.append(time.perf_counter() - began)

  with tempfile.TemporaryDirectory() as folder:
    _checkpoints._Slot.offer = timed
    flags = (f"--from={workdir}", f"--workdir={folder}", "--seed_attack=none")
    assert cli.main(["fuzz", *flags, "--max_seconds=60", "--quiet"]) == 0
    stats = store.read(folder).results["fuzz"]
  return {
    **{name: stats[name] for name in ("mutations", "cases", "seconds")},
    "saves": sum(each > 0.01 for each in saving),
    "saving_share": sum(saving) / stats["seconds"],
    "host_share": 1 - stats["waiting_seconds"] / stats["seconds"],
    "peak_gigabytes": gigabytes("VmHWM"),
  }


def main(workdir: str) -> None:
  context = multiprocessing.get_context("spawn")
  with concurrent.futures.ProcessPoolExecutor(
    1, context, max_tasks_per_child=1
  ) as pool:
    found = {
      "sizes": [pool.submit(measure, workdir, *size).result() for size in SIZES],
      "lenet5": pool.submit(profile, workdir, 16384, 2048).result(),
      "resnet20": pool.submit(profile, workdir, 256, 32, "resnet20").result(),
      "long_run": pool.submit(long_run, workdir).result(),
    }
  KEPT.write_text(text := json.dumps(found, indent=1) + "\n")
  print(text)


if __name__ == "__main__":
  main(*sys.argv[1:])
