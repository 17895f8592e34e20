"""The results in words, for the page and the terminal alike."""

import pathlib
import shlex
from collections.abc import Sequence
from typing import Any

from twinfuzz_jax import evaluation, store
from twinfuzz_jax.report import _hardening_text, _threat_text
from twinfuzz_jax.store import Results

_FEW_SEEDS = 0.01  # As a share of the candidates.
_FEW_IMAGES = 200  # A score on fewer has its interval in the headline.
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


def threats(results: Results, scores: store.ModelScores | None = None) -> str:
  """What an evaluation was made under; by default, the latest."""
  config, latest = results["config"], results["evaluations"][-1:]
  scores = scores or next(iter(latest), None)
  if scores and (found := scores.get("threats")):
    return _threat_text.describe_all(found)
  if not scores and config.get("threats"):
    return ", ".join(config["threats"])
  made_at: dict[str, Any] = config | (scores or {})
  return _threat_text.ball(made_at["norm"], made_at["eps"])


def percent(value: float | None) -> str:
  return "n/a" if value is None else f"{100 * value:.1f}%"


def measure(results: Results) -> str:
  return "accuracy" if results["data"]["labelled"] else "consistency"


def row_name(results: Results, name: str) -> str:
  """A model's name, with its suite and its threats where the models' differ."""
  terms = {n: (e["suite"], threats(results, e)) for n, e in results["models"].items()}
  columns = zip(terms[name], *terms.values(), strict=True)
  mixed = [column[0] for column in columns if len(set(column)) > 1]
  return f"{name} ({', '.join(mixed)})" if mixed else name


def commands(results: Results) -> list[str]:
  """What to type to repeat the run."""
  chained = ["--workdir=repeat"] if len(results["commands"]) > 1 else []
  return [shlex.join(["twinfuzz", *each, *chained]) for each in results["commands"]]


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


def _finds(results: Results, fuzz: store.Fuzzing) -> str:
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


def leading_model(results: Results) -> str:
  """The scored model that a reader cares about most."""
  if results["commands"][-1][0] == "scan":
    return results["evaluations"][-1]["model"]
  extra = ["model"] if results["subject"] != "model" else []
  names = (*extra, "hardened", "retrained", results["subject"], *results["models"])
  return next(name for name in names if name in results["models"])


def rounds(results: Results) -> str:
  made = results["saved_models"]["retrained"]
  count, last = len(made["rounds"]) - 1, made["rounds"][-1]
  floors = " and ".join(f"--{name}={floor:g}" for name, floor in made["floors"].items())
  outcome = {
    None: f"Retraining took all {count} rounds, with no floor to stop at.",
    True: f"Round {count} met {floors}, so the rounds stopped there.",
    False: f"The rounds ran out after {count}, without meeting {floors}.",
  }
  return (
    f"{outcome[made['met']]} On the validation share, that model scores "
    f"{percent(last['clean'])} clean, {percent(last['transfer'])} transfer and "
    f"{percent(last['white_box'])} white-box."
  )


def _ranking(results: Results, ranking: store.Ranking) -> str:
  held_out = results["data"]["test_is_held_out"]
  whence = {
    None: pathlib.PurePath(ranking["file"] or "cases.npz").name,
    "whole": "the whole set",
    "test": "a held-out fifth of the set" if held_out else "the test split",
  }[ranking["split"]]
  line = f"`{ranking['method']}` ranked {ranking['inputs']:,} inputs of {whence}"
  if ranking["queries"] is not None:
    line += f", with {ranking['queries']:,} queries"
  if not (found := ranking["metrics"]):
    return f"{line}. They have no labels, so the ranking is not scored."
  if found["note"]:
    return f"{line}. {found['note']}"
  ours, best, chance = (found[name] for name in ("ranking", "ceiling", "random"))
  return (
    f"{line}. {percent(found['fault_share'])} are faults. RAUC is "
    f"{ours['rauc']:.3f} (random order {chance['rauc']:.3f}, ceiling 1) and APFD "
    f"{ours['apfd']:.3f} (random order {chance['apfd']:.3f}, "
    f"ceiling {best['apfd']:.3f})."
  )


def _width(interval: Sequence[float], images: int) -> str:
  if images >= _FEW_IMAGES:
    return ""
  low, high = map(percent, interval)
  return f" (95% interval {low} to {high}, on only {images} images)"


def frozen_on(entry: store.ModelScores) -> str:
  """A model from outside shares the name `model` with the directory's own."""
  assert entry["transfer_set"]
  source = entry["transfer_set"]["source"]
  is_namesake = entry["path"] and source == entry["model"]
  return "the directory's own model" if is_namesake else f"`{source}`"


def _headline(results: Results) -> str:
  scored, name = results["models"], leading_model(results)
  entry = scored[name]
  intervals, sizes = entry["intervals"], entry["sizes"]
  clean = percent(entry["clean"])
  if not sizes["white_box"]:
    width = _width(intervals["clean"], sizes["clean"])
    return f"`{name}` has {clean} {measure(results)} on clean images{width}."
  search = "a search within" if entry.get("threats") else "a fresh attack at"
  line = (
    f"Under {search} {threats(results, entry)}, `{name}` keeps "
    f"{percent(entry['white_box']['worst_case'])} {measure(results)}"
    f"{_width(intervals['white_box']['worst_case'], sizes['white_box'])}, against "
    f"{clean} on clean images"
  )
  if not (entry["transfer"] and entry["transfer_set"]):
    return line + "."
  low, high = (percent(f(entry["transfer"].values())) for f in (min, max))
  span = low if low == high else f"{low} to {high}"
  return f"{line} and {span} on attacks frozen on {frozen_on(entry)}."


def breaking_eps(entry: store.ModelScores) -> str:
  """The median, also in grey levels where that is the usual unit."""
  curve = entry["by_eps"]
  if not curve or not (median := curve.get("median")):
    return "n/a"
  in_levels = curve["norm"] == "linf" and median < 0.05
  return f"{median:.3g}{f' ({255 * median:.2g}/255)' * in_levels}"


def _about_scan(results: Results, name: str) -> list[str]:
  entry, lines = results["models"][name], []
  sizes, intervals = entry["sizes"], entry["intervals"]
  if results["data"]["labelled"]:
    lines.append(
      f"`{name}` is right on {percent(entry['clean'])} of {sizes['clean']:,} clean "
      f"images{_width(intervals['clean'], sizes['clean'])}."
    )
  lines += _threat_text.harm(entry, measure(results))
  others = [t for n, t in entry["threats"].items() if n not in _threat_text.BALLS]
  if others:
    by_ball = sum(entry["broken"].get(ball, 0) for ball in _threat_text.BALLS)
    right = sizes["white_box"] - entry["broken"]["clean"]
    broken = sum(entry["broken"].values()) - entry["broken"]["clean"] - by_ball
    lines.append(
      f"A search within those limits broke {broken:,} of {right:,} images that it gets "
      "right when clean."
    )
  if (median := breaking_eps(entry)) != "n/a":
    lines.append(f"A deliberate attack breaks half of them with an eps of {median}.")
  if 0 < sizes["white_box"] < _FEW_IMAGES:
    low, high = evaluation.Accuracy(
      sizes["white_box"] // 2, sizes["white_box"]
    ).interval
    lines.append(
      f"On {sizes['white_box']} images, a figure may be off by {50 * (high - low):.0f} "
      "points."
    )
  if not entry["complete"]:
    lines.append("A longer --max_seconds with this --workdir goes on to more images.")
  return lines


def _about_scores(results: Results, name: str) -> list[str]:
  entry = results["models"][name]
  if entry["suite"] == "scan":
    return _about_scan(results, name)
  lines = [_headline(results), *_threat_text.harm(entry, measure(results))]
  if (median := breaking_eps(entry)) != "n/a":
    lines.append(f"An eps of {median} breaks half of the images that it gets right.")
  attacked, clean = entry["sizes"]["white_box"], entry["sizes"]["clean"]
  if entry["suite"] == "standard" and attacked < min(_FEW_IMAGES, clean):
    lines.append("--suite=adaptive scores several times as many images in this time.")
  return lines


def points(gain: store.Difference) -> str:
  low, high = (100 * each for each in gain["interval"])
  return (
    f"{100 * gain['difference']:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
  )


def _gain(results: Results, gain: store.Difference) -> str:
  low, high = gain["interval"]
  effect = (
    "raised" if low > 0 else "lowered" if high < 0 else "did not measurably change"
  )
  return (
    f"Against the same fine-tuning with no cases, retraining on the cases {effect} "
    f"white-box {measure(results)}: {points(gain)}."
  )


def verdict(results: Results) -> list[str]:
  """The findings that matter most, the most important first."""
  lines = _about_scores(results, leading_model(results)) if results["models"] else []
  if "baseline" in results:
    lines += _threat_text.against_baseline(results["baseline"])
  if results["ranking"]:
    lines.append(_ranking(results, results["ranking"]))
  if results["fuzz"]:
    leads = results["commands"][-1][0] in ("run", "fuzz")
    lines.insert(0 if leads else len(lines), _finds(results, results["fuzz"]))
  if "rounds" in results["saved_models"].get("retrained", {}):
    lines.append(rounds(results))
  if (gain := results["gain_over_control"]) and gain["white_box"]["worst_case"]:
    lines.append(_gain(results, gain["white_box"]["worst_case"]))
  if "hardened" in results["saved_models"]:
    latest = results["commands"][-1][0]
    if latest in ("run", "harden") or "hardened" not in results["models"]:
      lines.insert(
        0 if latest == "harden" else len(lines),
        _hardening_text.summary(results, measure(results)),
      )
  if unscored := [
    name
    for name in results["saved_models"]
    if name not in (*results["models"], "model")
  ]:
    lines.append(
      f"Saved under models/ and not yet scored: {', '.join(unscored)}. `twinfuzz "
      "evaluate` with this --workdir scores them."
    )
  if not results["data"]["labelled"] and (results["models"] or results["fuzz"]):
    lines.append(
      "The images have no labels. The subject's predictions on the clean images stand "
      "in, so the scores measure consistency with those."
    )
  return lines


def images_broken(entry: store.ModelScores) -> str:
  """Of the attacked images that are right when clean."""
  if not (broken := entry["broken"]):
    return "n/a"
  right = entry["sizes"]["white_box"] - broken["clean"]
  return f"{sum(broken.values()) - broken['clean']:,} of {right:,}"
