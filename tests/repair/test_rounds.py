"""RobOT's rounds as a call, against the command that runs them as stages."""

import numpy as np
import pytest
from commands import twinfuzz

from twinfuzz_jax import (
  attacks,
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  repair,
  selection,
  store,
  training,
)


@pytest.mark.slow
def test_the_call_and_the_command_give_the_same_model(twins, tmp_path):
  models.save(twins[0], tmp_path / "m")
  flags = "--fuzzer=none --num_cases=40 --rounds=2 --select=fol --select_size=0.5"
  flags += (
    " --train_size=400 --test_size=20 --retrain_epochs=1 --attacks=fgsm --noharden"
  )
  twinfuzz("run", *flags.split(), f"--model={tmp_path}/m", f"--workdir={tmp_path}/w")
  run = store.read(tmp_path / "w")

  made = repair.rounds(
    fuzzers.none(),
    twins[0],
    *data.load(train_size=400).train.hold_out(0.05),
    kernels.Budget(0.1),
    count=2,
    select=selection.fol,
    select_size=0.5,
    options=fuzzing.Options(num_cases=40),
    recipe=training.Recipe(epochs=1),
    suite=evaluation.Suite([attacks.fgsm()], [attacks.fgsm()]),
  )
  assert [len(cases) for cases in made.cases] == [20, 20] and not made.met
  for name, weights in run.model("retrained").params.items():
    np.testing.assert_array_equal(made.classifier.params[name], weights)
  theirs = run.results["saved_models"]["retrained"]["rounds"]
  assert [r["clean"] for r in theirs] == [r["clean"] for r in made.scores]
  assert len(run.cases(2)) == 40
