"""What fuzzing found and why it stopped, in words."""

from twinfuzz_jax import store
from twinfuzz_jax.store import Results

_FEW_SEEDS = 0.01  # As a share of the candidates.
REMOVED = {
  "correct_only": "the subject is wrong on the clean image",
  "right_when_clean": "the subject is wrong on the clean image",
  "new_class": "no fault yet, or one of a class that it has found",
  "agreement": "the twins disagree",
  "ssim": "too unlike the origin",
  "quality": "too unlike the origin",
  "class_change": "the class did not change",
  "gradient": "the gradient is too small",
  "disagreement": "the three models agree",
  "misclassified": "the subject is right",
  "deep_features": "not among its parent's most alike children, or not alike enough",
  "feedback": "its FOL set no record",
  "unmoved": "the step moved nothing, as when the gradient is zero or not finite",
  "undecided": "so near a boundary that it might not replay",
  "repeat": "already found",
  "cases_per_seed": "beyond --cases_per_seed",
  "num_cases": "beyond --num_cases",
}
_REMEDIES = {
  "correct_only": "Leave out --correct_only, or check the model's clean accuracy.",
  "unmoved": "Check that --eps is above zero and that the model has gradients.",
  "undecided": "Check that the model's logits are finite and differ between classes.",
}
STOPPED = {
  "num_cases": "it had the cases asked for",
  "max_mutations": "it reached --max_mutations",
  "max_seconds": "it reached --max_seconds",
  "no_seeds": "there were no seeds",
  "exhausted": "nothing was left to try",
  "no_new_cases": "it had stopped finding new cases",
}


def _losses(fuzz: store.Fuzzing, what: str, left: int) -> str:
  """What each filter removed of the candidates or mutants, and how to lose fewer."""
  removed = fuzz["candidates_removed" if what == "candidates" else "mutants_removed"]
  if not any(removed.values()):
    return f"It stopped because {STOPPED[fuzz['stopped_by']]}."
  causes = ", ".join(f"{name} removed {n:,}" for name, n in removed.items() if n)
  remedy = (_REMEDIES | fuzz["remedies"]).get(
    max(removed, key=lambda name: removed[name]), ""
  )
  return f"Of {sum(removed.values()) + left:,} {what}, {causes}. {remedy}".strip()


def _broken(results: Results, fuzz: store.Fuzzing) -> str:
  # Screening has shown how many images the subject gets right.
  screened = (
    "right_when_clean" in fuzz["candidates_removed"] and not fuzz["seed_attack"]
  )
  total = f" of {fuzz['seeds']:,}" if screened else ""
  images = f"{fuzz['origins_broken']:,}{total} images"
  if not results["data"]["labelled"]:
    return f"Fuzzing broke {images}: it changed the prediction of `{fuzz['subject']}`."
  return f"Fuzzing broke {images} that `{fuzz['subject']}` classifies correctly."


def _ending(fuzz: store.Fuzzing) -> str:
  """Why it stopped, if that says whether more time would help."""
  if fuzz["fuzzer"] == "hunt":
    if fuzz["stopped_by"] == "exhausted":
      return " It ran until nothing was left: each image is broken or looks hopeless."
    return (
      f" It stopped because {STOPPED[fuzz['stopped_by']]}, with images left to try."
    )
  if (stalled := fuzz.get("stalled_after")) is None:
    return ""
  fresh = """, as does --fuzzer_args='{"fresh_seeds": true}'"""
  return (
    f" It had stopped finding new images: 95% of them were broken after {stalled:.1f} "
    f"of its {fuzz['seconds']:.1f} s. --fuzzer=hunt goes on to other images"
    f"{fresh * (fuzz['fuzzer'] == 'twinfuzz' and bool(fuzz['seed_attack']))}."
  )


def finds(results: Results, fuzz: store.Fuzzing) -> str:
  if not fuzz["seeds"]:
    return f"Fuzzing found no seeds. {_losses(fuzz, 'candidates', 0)}"
  if not fuzz["cases"]:
    return f"Fuzzing found no cases. {_losses(fuzz, 'mutants', 0)}{_ending(fuzz)}"
  line = (
    f"{_broken(results, fuzz)} It found {fuzz['cases']:,} cases, of which "
    f"{fuzz['faults']:,} are faults, and confused {fuzz['pairs_confused']:,} pairs of "
    f"classes.{_ending(fuzz)}"
  )
  if not fuzz["bounded"]:
    line += (
      f" This fuzzer is not held to eps: its cases lie {fuzz['mean_distance']:.3g} "
      f"from their origins on average and up to {fuzz['max_distance']:.3g}, with a "
      f"mean SSIM of {fuzz['mean_ssim']:.2f}. They inherit their origins' labels, "
      "which may no longer be true, so look at them before you count them as faults."
    )
  if fuzz["seeds"] < _FEW_SEEDS * fuzz["candidates"]:
    losses = _losses(fuzz, "candidates", fuzz["seeds"])
    line += f" All descend from only {fuzz['seeds']:,} seeds. {losses}"
  if saved := fuzz.get("exported"):
    line += (
      f" Of {saved['tried']:,} rounded to 8 bits, {saved['survived']:,} are still "
      "faults, and are saved in faults/."
    )
  return line
