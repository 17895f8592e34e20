"""What hardening gained and lost, and which model to ship, in words."""

from collections.abc import Sequence

from twinfuzz_jax import store
from twinfuzz_jax.report import _threat_text

_NOTABLE = 0.02  # A smaller change is within the noise of validation.
_CLASSES_NAMED = 8


def _percent(value: float) -> str:
  return f"{100 * value:.1f}%"


def _before_and_after(
  made: store.SavedModel,
) -> tuple[store.HardeningCheck, store.HardeningCheck] | None:
  """None without validation, or from a release that did not score the start."""
  if made["chosen"] is None or made["checks"][0]["epochs"]:
    return None
  return made["checks"][0], made["checks"][made["chosen"]]


def _original(made: store.SavedModel) -> str:
  return "your own model" if made["start"] == "model" else f"models/{made['start']}"


def _remedy(made: store.SavedModel) -> str:
  ramp = """, or grow it more slowly with --hardener_args='{"ramp": 0.5}'"""
  return (
    "Train longer or on more images, change --harden_learning_rate, or lower the "
    f"threat's limit{ramp * (made.get('hardener') == 'corpus')}."
  )


def _costs(
  made: store.SavedModel, class_names: Sequence[str], measure: str
) -> list[str]:
  """What makes the hardened model a doubtful trade."""
  if not (pair := _before_and_after(made)):
    return []
  (before, after), found = pair, []
  lost, gained = (
    before["clean"] - after["clean"],
    after["white_box"] - before["white_box"],
  )
  if lost > max(gained, _NOTABLE):
    found.append(
      f"Hardening lost more than it gained: {100 * lost:.1f} points of clean "
      f"{measure}, for {100 * gained:.1f} of white-box {measure}. {_remedy(made)}"
    )
  if vanished := made.get("vanished"):
    names = ", ".join(class_names[i] for i in vanished[:_CLASSES_NAMED])
    found.append(
      "The hardened model almost never gets these classes right any more: "
      f"{names}{', ...' * (len(vanished) > _CLASSES_NAMED)}. {_remedy(made)}"
    )
  if after["clean"] < (floor := made.get("min_clean") or 0):
    found.append(
      f"No checkpoint met --min_clean={floor:g} on the validation share, not even the "
      "starting weights."
    )
  return found


def warnings(
  made: store.SavedModel, class_names: Sequence[str], measure: str
) -> list[str]:
  found = _costs(made, class_names, measure)
  if made["collapsed"]:
    found.append(
      "Robustness collapsed during hardening, and the best checkpoint was kept. Lower "
      """--harden_learning_rate or --eps, or use --hardener_args='{"steps": 8}'."""
    )
  if _before_and_after(made) and not made["chosen"]:
    floor = " and kept --min_clean" * bool(made.get("min_clean"))
    found.append(
      f"No checkpoint improved on the starting weights{floor}, so models/hardened is a "
      f"copy of them. {_remedy(made)}"
    )
  return found


def summary(results: store.Results, measure: str) -> str:
  made = results["saved_models"]["hardened"]
  if made["chosen"] is None:
    return "With no images to validate on, hardening kept its last weights."
  threat = made.get("threat", "linf")
  under = "`quick`" if threat in _threat_text.BALLS else f"a search of {threat}"
  kept, last = made["checks"][made["chosen"]], made["checks"][-1]
  which = f"the weights after {kept['epochs']:.3g} of {last['epochs']:.3g} epochs"
  if not (pair := _before_and_after(made)):
    return (
      f"Hardening kept {which}. On the validation share they score "
      f"{_percent(kept['clean'])} clean and {_percent(kept['white_box'])} white-box "
      f"under {under}."
    )
  before, after = pair[0], kept if made["chosen"] else last
  change = (
    f"On the validation share, hardening took clean {measure} from "
    f"{_percent(before['clean'])} to {_percent(after['clean'])}, and white-box "
    f"{measure} under {under} from {_percent(before['white_box'])} to "
    f"{_percent(after['white_box'])}."
  )
  if not made["chosen"]:
    return f"{change} It went back to the starting weights: ship {_original(made)}."
  if _costs(made, results["data"]["class_names"], measure):
    return (
      f"{change} Ship {_original(made)}, unless that trade suits you: models/hardened "
      f"has {which}."
    )
  if after["white_box"] - before["white_box"] <= _NOTABLE:
    return f"{change} That is no clear gain: ship {_original(made)}, or train longer."
  return f"{change} Ship models/hardened, which has {which}."
