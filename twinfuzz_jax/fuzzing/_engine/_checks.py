"""What a campaign checks before it does any work."""

from collections.abc import Sequence

import numpy as np

from twinfuzz_jax import _errors, attacks, data, threats
from twinfuzz_jax.fuzzing import _cases, _parts, _threat_check
from twinfuzz_jax.fuzzing._engine import _collector, _seeds, _step
from twinfuzz_jax.fuzzing._observation import Context


def _check_names(fuzzer: _parts.Fuzzer, threat: threats.Threat) -> None:
  columns = {*_cases.COLUMNS, "twin_predictions"}
  if not threats.is_ball(threat):
    columns |= {n for n in fuzzer.scores if n.split("/")[0] == "parameters"}
    columns.add("severity")
  if taken := fuzzer.scores.keys() & columns:
    raise _errors.InputError(f"A case already has {min(taken)!r}. Rename that score.")
  own = {_step.UNMOVED, _step.FEEDBACK, _step.UNDECIDED, _seeds.MISCLASSIFIED}
  if taken := _parts.filters_of(fuzzer).keys() & {*own, *_collector.REFUSALS}:
    raise _errors.InputError(f"The name {min(taken)!r} is taken. Rename that filter.")


def check(
  fuzzer: _parts.Fuzzer,
  context: Context,
  split: data.Split,
  starts: np.ndarray | None,
  seed_attacks: Sequence[attacks.Attack],
) -> None:
  """Raises `InputError` for arguments that do not fit together."""
  threat = context.budget
  threats.check(threat, split.image_shape)
  _threat_check.check_threat(fuzzer, threat, context.subject)
  if fuzzer.fresh_attack:
    attacks.check_threat(fuzzer.fresh_attack, threat)
  if starts is None:
    for attack in seed_attacks:
      attacks.check_threat(attack, threat)
  else:
    threats.require_ball(threat, "Fuzzing from the images of `starts=`")
    if starts.shape != (len(split), *split.image_shape):
      raise _errors.InputError(
        f"`starts` has shape {starts.shape}, but needs an image for each of {split}."
      )
  if context.vulnerable and context.resistant:
    raise _errors.InputError("The subject is one twin; pass only the other.")
  if fuzzer.needs_twin and not context.twin:
    raise _errors.InputError(
      "This fuzzer needs two models. Pass the subject's twin as `vulnerable` or "
      "`resistant`; training.adversarial_examples helps derive one."
    )
  for model in filter(None, (context.subject, context.twin)):
    labels = np.zeros(0) if split.labels is None else split.labels
    attacks.check_inputs(model, split.image_shape, labels)
  fuzzer.check(context.subject)
  _check_names(fuzzer, threat)
