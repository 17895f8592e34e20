"""Our fuzzing loop, training step and `standard` suite, in pairs with PyTorch's.

pip install ".[benchmark]" && pip install --no-deps pyautoattack==0.2.0
python -m experiments.benchmarks.speed --model=lenet5

Both sides take turns in one process, so run it on a quiet machine. With the extra
`cuda` installed, both use the GPU. Results are kept by model and backend.
"""

import argparse
import contextlib
import functools
import json
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Room for PyTorch.

import jax
import torch

from experiments import RESULTS
from experiments.benchmarks import torch_models, torch_peer
from twinfuzz_jax import cli, data, evaluation, kernels, models, training

SECONDS = 3
JOBS = "fuzzing,compile,bim_seeds,few_seeds,training,standard"
# The twins' training, and the seeds. ResNet-20's speed does not depend on its accuracy.
FLAGS = {
  "lenet5": ["--dataset=sample", "--num_seeds=8192"],
  "resnet20": [
    *("--dataset=data/cifar10.npz", "--train_size=1024", "--test_size=64"),
    *("--epochs=1", "--num_seeds=256"),
  ],
}
# TwinFuzz's default seeds; and as few as it gets from twins that agree on 1% of them.
BIM_SEEDS = {"bim_seeds": [], "few_seeds": ["--num_seeds=1400"]}
PEER_SIZES = {"lenet5": (64, 128, 256, 512, 1024), "resnet20": (4, 8, 16, 32, 64)}
Rate = Callable[[], float]


class Bench:
  def __init__(self, name: str, root: pathlib.Path, bfloat16: bool) -> None:
    self.name, self.root, self.bfloat16, self.runs = name, root, bfloat16, []
    self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    where = f"--workdir={root}/twins"
    self.twinfuzz("train", where, f"--model={name}", *FLAGS[name][:-1])
    self.folder = root / "twins/models/resistant"
    self.model = models.load(self.folder)
    self.dataset = data.load(FLAGS[name][0].partition("=")[2])
    self.images, self.labels = self.tensors(self.dataset.train[:8192])

  def twinfuzz(self, *arguments: str) -> None:
    with contextlib.redirect_stdout(None):
      assert cli.main([*arguments, "--quiet"]) == 0

  def tensors(self, split: data.Split) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.tensor(split.images, device=self.device).permute(0, 3, 1, 2)
    return images, torch.tensor(split.labels, device=self.device).long()

  def peer(self, twin: str) -> torch_models.Model:
    folder = self.folder.with_name(twin)
    return torch_models.build(torch_models.weights(folder, self.device))

  def our_fuzzing(self, *seeds: str) -> float:
    workdir = self.root / str(len(self.runs))
    flags = [f"--from={self.root}/twins", f"--workdir={workdir}", *seeds]
    self.twinfuzz(
      "fuzz", *flags, f"--bfloat16={self.bfloat16}", f"--max_seconds={SECONDS}"
    )
    self.runs.append(
      stats := json.loads((workdir / "results.json").read_text())["fuzz"]
    )
    return stats["mutations"] / stats["seconds"]

  def fuzzing(self, with_compile: bool, *seeds: str) -> dict[str, Rate]:
    twins, batch = (
      (self.peer("vulnerable"), self.peer("resistant")),
      (self.images, self.labels),
    )
    eager, sizes = functools.partial(torch_peer.visit, *twins), PEER_SIZES[self.name]
    if self.device == "cuda":
      sizes = (512, 2048, 8192)
    size = max(sizes, key=lambda n: torch_peer.rate(eager, *batch, n, 1.5))
    runs = {"torch": eager}
    if with_compile:
      x = self.images[:size]
      runs["torch.compile"] = torch_peer.compiled(
        *twins, x, x.clone(), self.labels[:size]
      )
    return {"ours": functools.partial(self.our_fuzzing, *seeds)} | {
      name: functools.partial(torch_peer.rate, run, *batch, size, SECONDS)
      for name, run in runs.items()
    }

  def training(self) -> dict[str, Rate]:
    """Images a second, with Adam on batches of 64."""
    count = 8192 if self.name == "lenet5" else 1024
    weights = torch_models.weights(self.folder, self.device)
    model = torch_models.build(weights, training=True)
    learnt = [weights[k].requires_grad_() for k in self.model.params]
    adam = torch.optim.Adam(learnt, fused=True)

    def theirs() -> None:
      for x, y in zip(
        self.images[:count].split(64), self.labels.split(64), strict=False
      ):
        adam.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        adam.step()
      loss.item()

    inputs = (self.model, self.dataset.train[:count], training.Recipe(epochs=1))
    return {
      "ours": timed(lambda: training.train(*inputs), count),
      "torch": timed(theirs, count),
    }

  def standard(self) -> dict[str, Rate]:
    """Images a second under the same three attacks, at an eps that most withstand."""
    from pyautoattack import AutoAttack

    test, eps = self.dataset.test[:100], 0.01
    inputs = (self.model, test, kernels.Budget(eps))
    peer = AutoAttack(self.peer("resistant"), eps=eps, seed=0, device=self.device)
    peer.attacks_to_run = ["apgd-ce", "apgd-t", "square"]
    images, labels = self.tensors(test)
    suite = evaluation.standard()
    return {
      "ours": timed(lambda: evaluation.evaluate(*inputs, suite=suite), len(test)),
      "torch": timed(
        lambda: peer.run_standard_evaluation(images.contiguous(), labels), len(test)
      ),
    }

  def limit(self) -> float:
    """Mutations a second, if six dense passes ran as fast as a large matrix product."""
    square = torch.rand(2048, 2048, device=self.device)
    product = timed(lambda: (square @ square)[0, 0].item(), 2048**3)
    return max(product() for _ in range(10)) / (6 * self.model.multiply_adds)


def timed(work: Callable[[], object], amount: int) -> Rate:
  def rate() -> float:
    began = time.perf_counter()
    work()
    return amount / (time.perf_counter() - began)

  return rate


def in_pairs(sides: dict[str, Rate], pairs: int) -> dict:
  _, *rounds = ({k: rate() for k, rate in sides.items()} for _ in range(pairs + 1))
  found = {"medians": {k: statistics.median(r[k] for r in rounds) for k in sides}}
  for peer in sides.keys() - {"ours"}:
    ratios = sorted(each["ours"] / each[peer] for each in rounds)
    found[f"over {peer}"] = {"median": statistics.median(ratios), "ratios": ratios}
  return found


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--model", choices=FLAGS, default="lenet5")
  parser.add_argument("--jobs", default=JOBS)
  parser.add_argument("--pairs", type=int, default=5)
  parser.add_argument("--bfloat16", action="store_true")
  parser.add_argument("--out", type=pathlib.Path, help="Another file for the results.")
  arguments = parser.parse_args()
  jobs = arguments.jobs.split(",")
  kernels.use_all_cores()
  torch.backends.cudnn.allow_tf32 = arguments.bfloat16  # Ours judges in full precision.
  name = f"speed_{arguments.model}_{jax.default_backend()}"
  file = arguments.out or RESULTS / f"{name}{'_bfloat16' * arguments.bfloat16}.json"
  found = json.loads(file.read_text()) if file.exists() else {}
  with tempfile.TemporaryDirectory() as scratch:
    bench = Bench(arguments.model, pathlib.Path(scratch), arguments.bfloat16)
    if "fuzzing" in jobs:
      seeds = (FLAGS[arguments.model][-1], "--seed_attack=none")
      sides = bench.fuzzing("compile" in jobs, *seeds)
      found["fuzzing"] = in_pairs(sides, arguments.pairs) | {
        "arithmetic_limit": bench.limit(),
        "host_share": statistics.median(
          1 - each["waiting_seconds"] / each["seconds"] for each in bench.runs
        ),
      }
    for job, seeds in BIM_SEEDS.items():
      if job in jobs:
        found[job] = in_pairs(bench.fuzzing(False, *seeds), arguments.pairs)
        found[job]["seeds"] = bench.runs[-1]["seeds"]
    for job in ("training", "standard"):
      if job in jobs:
        found[job] = in_pairs(getattr(bench, job)(), arguments.pairs)
    found["versions"] = json.loads((bench.root / "twins/results.json").read_text())[
      "versions"
    ]
  found["versions"] |= {
    "torch": torch.__version__,
    "device": jax.devices()[0].device_kind,
  }
  file.write_text(text := json.dumps(found, indent=1) + "\n")
  print(text)


if __name__ == "__main__":
  main()
