"""The stage that hardens a model."""

from typing import Any

from twinfuzz_jax import repair
from twinfuzz_jax.pipeline.engine._job import HARDENED, Job
from twinfuzz_jax.pipeline.stages import _training

_FLAGS = ("hardener", "hardener_args", "harden_epochs", "harden_learning_rate")


def add_hardening(job: Job) -> None:
  inputs, s = job.inputs, job.settings
  start, recipe = _training.add_start(job), inputs.hardening_recipe

  def run() -> dict[str, Any]:
    splits = (inputs.split("train"), inputs.split("validation"))
    made = repair.harden(
      job.model(start), *splits, inputs.budget, inputs.hardener, recipe
    )
    job.save(HARDENED, made.classifier)
    return {
      "trained": True,
      "start": start,
      "hardener": s.hardener,
      "checks": [check._asdict() for check in made.checks],
      "chosen": made.chosen,
      "collapsed": made.collapsed,
    }

  own = {"start": start, "train_batch_size": recipe.batch_size}
  key = job.facts.key("vulnerable", "eps", "norm", "augment", *_FLAGS, **own)
  _training.add_model(job, HARDENED, key, run, start)
