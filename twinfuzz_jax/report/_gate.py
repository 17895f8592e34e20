"""A gate's verdict, and each score before and after."""

from collections.abc import Sequence

from twinfuzz_jax import evaluation, store
from twinfuzz_jax.report import _html
from twinfuzz_jax.report._html import Markup, tag
from twinfuzz_jax.report._threat_text import listed

_WORDS = {"passed": "Passed", "undecided": "UNDECIDED", "failed": "FAILED"}
_CLEAN_PRINTED, _OTHERS_PRINTED, _FILES_ON_PAGE = 20, 4, 500  # Files for each score.


def _share(share: float, images: int) -> str:
  return f"{round(share * images):,} ({100 * share:.1f}%)" if images else "n/a"


def _span(score: store.ComparedScore) -> str:
  low, high = (100 * end for end in score["interval"])
  return f"{low:+.1f} to {high:+.1f}" if score["images"] else "n/a"


def table(compared: store.Comparison) -> list[list[str]]:
  head = ["", "images", "right before", "right after", "change, 95%", "verdict"]
  return [head] + [
    [
      each["score"],
      f"{each['images']:,}",
      *(_share(share, each["images"]) for share in (each["before"], each["after"])),
      _span(each),
      each["verdict"],
    ]
    for each in compared["scores"]
  ]


def _files(names: Sequence[str], most: int) -> str:
  more = f" and {len(names) - most:,} more in results.json" * (len(names) > most)
  return ", ".join(names[:most]) + more


def newly_wrong(compared: store.Comparison) -> list[str]:
  """The images lost when clean, and under each score that did not pass."""
  lines = []
  for each in compared["scores"]:
    name, files = each["score"], each["newly_wrong"]
    if files and (name == "clean" or each["verdict"] != "passed"):
      most = _CLEAN_PRINTED if name == "clean" else _OTHERS_PRINTED
      lines.append(f"Newly wrong, {name}: {_files(files, most)}")
  return lines


def _fall(each: store.ComparedScore) -> str:
  most = f" Most images lost: {listed(each['classes'])}." if each["classes"] else ""
  return (
    f"{each['score']} fell from {100 * each['before']:.1f}% to "
    f"{100 * each['after']:.1f}% on {each['images']:,} images.{most}"
  )


def _doubts(compared: store.Comparison) -> list[str]:
  unsure = [each for each in compared["scores"] if each["verdict"] == "undecided"]
  few = [each["score"] for each in unsure if each["images"] < evaluation.FEWEST_IMAGES]
  vague = [each["score"] for each in unsure if each["score"] not in few]
  fall = evaluation.fall_to_rule_out(compared["max_drop"])
  lines = [
    f"A pass needs {evaluation.FEWEST_IMAGES} images, and there are fewer for "
    f"{listed(few)}."
  ] * bool(few)
  lines += [
    f"A fall of {100 * fall:.0f} points is not ruled out for {listed(vague)}."
  ] * bool(vague)
  for reason in dict.fromkeys(compared["unmatched"].values()):
    names = [name for name, why in compared["unmatched"].items() if why == reason]
    lines.append(f"It cannot compare {listed(names)}: {reason}.")
  if compared["unmatched"]:
    lines.append(
      "Leave out --threats, --level, --eps, --suite and --attacks, so that the "
      "baseline's are used; or score its model again on these terms."
    )
  return lines


def _against_baseline(compared: store.Comparison) -> list[str]:
  verdict, allowed = compared["verdict"], f"--max_drop={compared['max_drop']:g}"
  count, model = len(compared["scores"]), compared["model"]
  scores = f"{count} score{'s' * (count != 1)} of `{model}`"
  fallen = sum(each["verdict"] == "failed" for each in compared["scores"])
  classes = len(compared["falls"]) - fallen
  more = f", and so did {classes} class{'es' * (classes != 1)}" * bool(classes)
  of_classes = f"{classes} of the classes of `{model}` fell by more than {allowed}."
  outcome = {
    "passed": f"of {scores} and its classes, none has clearly fallen by more than "
    f"{allowed}.",
    "failed": f"of {scores}, {fallen} fell by more than {allowed}{more}."
    if fallen
    else of_classes,
    "undecided": f"there is too little evidence that `{model}` is as good.",
  }[verdict]
  lines = [f"{_WORDS[verdict]} --baseline: {outcome}", *map(_fall, compared["falls"])]
  lines += _doubts(compared) if verdict == "undecided" else []
  told = compared["unmatched"] if verdict == "undecided" else ()
  if others := [name for name in compared["left_out"] if name not in told]:
    lines.append(f"Not compared: {listed(others)}.")
  return lines


def _floor(floor: store.JudgedFloor, model: str) -> str:
  score = evaluation.Accuracy(floor["correct"], floor["images"])
  where = "" if floor["eps"] is None else f"At eps {floor['eps']:g}: "
  doubt = f" Its 95% interval reaches down to {score.interval[0]:.3f}."
  doubt = doubt if floor["verdict"] == "undecided" else ""
  return (
    f"{where}{_WORDS[floor['verdict']]} {floor['flag']}: `{model}` scores "
    f"{score.value:.4f}, {score.correct:,} of {score.size:,} images.{doubt}"
  )


def verdict(results: store.Results) -> list[str]:
  """The lines of the floors and the baseline. What decided the gate comes first."""
  if not (gate := results.get("gate")):
    return []
  parts = [(f["verdict"], [_floor(f, gate["model"])]) for f in gate["floors"]]
  if compared := results.get("baseline"):
    parts.insert(0, (compared["verdict"], _against_baseline(compared)))
  parts.sort(key=lambda part: part[0] != gate["verdict"])
  return [line for _, lines in parts for line in lines] + gate["to_settle"]


def section(results: store.Results) -> Markup | None:
  if not (compared := results.get("baseline")):
    return None
  head, *rows = table(compared)
  lost = (
    tag(
      "details",
      tag("summary", f"Newly wrong, {each['score']}: {len(each['newly_wrong']):,}"),
      tag("p", _files(each["newly_wrong"], _FILES_ON_PAGE)),
    )
    for each in compared["scores"]
    if each["newly_wrong"]
  )
  return _html.section(
    "Against the baseline",
    _html.table(["Score", *map(str.capitalize, head[1:])], rows),
    _html.note("Both models saw the same images. The change is in points."),
    lost,
  )
