"""The results in words, for the page and the terminal alike."""

import pathlib
import shlex
from collections.abc import Sequence
from typing import Any

from twinfuzz_jax import evaluation, store
from twinfuzz_jax.report import _fuzzing_text, _hardening_text, _threat_text
from twinfuzz_jax.store import Results

_FEW_IMAGES = 200  # A score on fewer has its interval in the headline.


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
    lines.append("The default suite scores several times as many images in this time.")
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


def _numbers(values: Sequence[float]) -> str:
  return ",".join("1/255" if v == 1 / 255 else f"{v:.6g}" for v in values)


def _preprocessing(results: Results) -> str:
  size = "x".join(map(str, results["data"]["image_shape"]))
  if not (used := results.get("preprocessing")):
    return f"Preprocessing: none; the black box gets {size} images in [0, 1]."
  flags = [f"--mean={_numbers(used['mean'])}", f"--std={_numbers(used['std'])}"]
  flags += ["--channel_order=bgr"] * (used["channel_order"] == "bgr")
  if used["resize"]:
    flags += [
      f"--resize={used['resize']}",
      f"--crop_fraction={used['crop_fraction']:g}",
    ]
  return f"Preprocessing: {size} images in [0, 1], with {' '.join(flags)}."


def verdict(results: Results) -> list[str]:
  """The findings that matter most, the most important first."""
  lines = _about_scores(results, leading_model(results)) if results["models"] else []
  if results["ranking"]:
    lines.append(_ranking(results, results["ranking"]))
  if results["fuzz"]:
    leads = results["commands"][-1][0] in ("run", "fuzz")
    lines.insert(
      0 if leads else len(lines), _fuzzing_text.finds(results, results["fuzz"])
    )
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
    whose = "baseline" if "baseline" in results else "subject"
    lines.append(
      f"The images have no labels. The {whose}'s predictions on the clean images stand "
      "in, so the scores measure consistency with those."
    )
  return [*(lines or ["Nothing has been run yet."]), _preprocessing(results)]


def images_broken(entry: store.ModelScores) -> str:
  """Of the attacked images that are right when clean."""
  if not (broken := entry["broken"]):
    return "n/a"
  right = entry["sizes"]["white_box"] - broken["clean"]
  return f"{sum(broken.values()) - broken['clean']:,} of {right:,}"
