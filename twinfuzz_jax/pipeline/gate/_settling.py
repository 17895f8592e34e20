"""What would settle a gate that had too few images to decide."""

import math
import shlex

from twinfuzz_jax import data
from twinfuzz_jax.pipeline.engine import Job
from twinfuzz_jax.pipeline.gate._baseline import Scoring
from twinfuzz_jax.pipeline.settings import SCAN_SECONDS, as_arguments

_TO_SPARE = 2  # The fewest images settle it only if they go exactly as the others did.


def _in_the_data(job: Job, needed: int) -> str | None:
  """The remedy, if the data has too few images to score."""
  dataset, scored = job.inputs.dataset, job.inputs.stored_split(job.split or "test")
  if needed <= len(scored):
    return None
  is_fifth = dataset.lone is not None and job.split == "test"
  stored = len(dataset.held_out or ()) if is_fifth else len(scored.stored.pixels)
  if needed <= stored:
    return (
      f"A --test_size of {min(_TO_SPARE * needed, stored)}, in a new --workdir, would "
      "settle it."
    )
  further = math.ceil((needed - stored) / (data.HELD_OUT_SHARE if is_fifth else 1))
  where = ", of which a fifth is held out," if is_fifth else ""
  return f"About {further:,} further images{where} would settle it."


def for_floor(job: Job, needed: int) -> str:
  size = _TO_SPARE * needed
  return _in_the_data(job, needed) or f"To settle it, add --attack_size={size}."


def _extended(job: Job, earlier: Scoring, images: int, needed: int) -> str:
  """The command that scores the baseline's model on enough images."""
  flags, workdir = dict(earlier.flags), earlier.workdir
  if earlier.is_scan:
    spent = workdir.flags.get("scan.max_seconds", SCAN_SECONDS)
    seconds = spent * _TO_SPARE * needed / max(images, needed / 4)
    flags = {name: flags[name] for name in flags.keys() - {"attack_args"}}
    flags["max_seconds"] = max(math.ceil(seconds), math.ceil(SCAN_SECONDS))
  else:
    # Only a part of the baseline's images may lie in the fifth that is scored now.
    is_mixed = job.inputs.dataset.lots is None or workdir.split_rule != "content"
    is_mixed &= job.split != earlier.about["split"]
    share = data.HELD_OUT_SHARE if is_mixed else 1
    flags["attack_size"] = math.ceil(_TO_SPARE * needed / share)
  flags |= {"model": earlier.about["path"], "workdir": str(workdir.path)}
  command = "scan" if earlier.is_scan else "evaluate"
  typed = {name: value for name, value in flags.items() if value != {}}
  return shlex.join(["twinfuzz", command, *as_arguments(typed)])


def for_score(
  job: Job, earlier: Scoring, replaced: str, images: int, needed: int, cap: int
) -> str:
  """`cap` is the user's --attack_size, or 0. `replaced`: see `Scoring.replaced_by`."""
  if remedy := _in_the_data(job, needed):
    return f"{remedy} Then score the baseline's model again too, in a new --workdir."
  if 0 < cap < needed <= len(earlier.record.result.get("rows", ())):
    return "To settle it, leave out --attack_size."
  lifted = " without --attack_size" if 0 < cap < needed else ""
  command = _extended(job, earlier, images, needed)
  if replaced:
    # The command would score the new model, and make it its own baseline.
    return (
      f"To settle it, put the baseline's model back at {replaced} and run: "
      f"{command}. Then repeat the gate{lifted}, with the new model under another "
      "name."
    )
  return f"To settle it, repeat the gate{lifted} after: {command}"
