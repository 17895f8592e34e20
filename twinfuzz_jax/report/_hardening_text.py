"""What hardening gained and lost, and which model to ship, in words."""

from collections.abc import Sequence

from twinfuzz_jax import evaluation, store
from twinfuzz_jax.report import _threat_text

_NOTABLE = 0.02  # A smaller change is not worth a new model, or a warning.
_REMEDY = (
  "Train longer or on more images, change --harden_learning_rate, or lower the "
  "threat's limit."
)
_FIND_OUT = "`twinfuzz evaluate` with this --workdir scores both on the test images."
_CLASSES_NAMED = 8


def _percent(value: float) -> str:
  return f"{100 * value:.1f}%"


def _changes(
  made: store.SavedModel,
) -> tuple[evaluation.Change, evaluation.Change] | None:
  """Clean and white-box. None without validation, or if no counts were stored."""
  if not (gains := made.get("gains")):
    return None
  return evaluation.Change(**gains["clean"]), evaluation.Change(**gains["white_box"])


def _original(made: store.SavedModel) -> str:
  return "your own model" if made["start"] == "model" else f"models/{made['start']}"


def _costs(
  made: store.SavedModel, class_names: Sequence[str], measure: str
) -> list[str]:
  """What makes the hardened model a doubtful trade."""
  if made["chosen"] is None:
    return []
  changes, found = _changes(made) if made["chosen"] else None, []
  lost, gained = (-changes[0].difference, changes[1].difference) if changes else (0, 0)
  if lost > max(gained, _NOTABLE):
    found.append(
      f"Hardening lost more than it gained: {100 * lost:.1f} points of clean "
      f"{measure}, for {100 * gained:.1f} of white-box {measure}. {_REMEDY}"
    )
  if vanished := made.get("vanished"):
    names = ", ".join(class_names[i] for i in vanished[:_CLASSES_NAMED])
    found.append(
      "The hardened model almost never gets these classes right any more: "
      f"{names}{', ...' * (len(vanished) > _CLASSES_NAMED)}. {_REMEDY}"
    )
  if made["checks"][made["chosen"]]["clean"] < (floor := made.get("min_clean") or 0):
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
  if made["chosen"] == 0 and not made["checks"][0]["epochs"]:
    floor = " and kept --min_clean" * bool(made.get("min_clean"))
    found.append(
      f"No checkpoint improved on the starting weights{floor}, so models/hardened is a "
      f"copy of them. {_REMEDY}"
    )
  return found


def _counted(change: evaluation.Change) -> str:
  before, after = (
    f"{n:,} of {change.images:,} ({_percent(n / change.images)})"
    for n in (change.before, change.after)
  )
  return f"from {before} to {after}"


def _advice(
  made: store.SavedModel,
  clean: evaluation.Change,
  robust: evaluation.Change,
  has_costs: bool,
) -> str:
  assert made["gains"]
  original = _original(made)
  epochs = f"{made['gains']['epochs']:.3g} of {made['checks'][-1]['epochs']:.3g} epochs"
  low, high = robust.interval()
  is_clear = low > 0 or high <= _NOTABLE or clean.interval()[1] < 0
  unsure = "These images cannot tell whether it helped."
  if not made["chosen"]:
    back = f"It went back to the starting weights: ship {original}."
    return back if is_clear else f"{unsure} {back}"
  if not is_clear:
    return f"{unsure} {_FIND_OUT}"
  if has_costs:
    return (
      f"Ship {original}, unless that trade suits you: models/hardened has the weights "
      f"after {epochs}."
    )
  if low <= 0 or robust.difference <= _NOTABLE:
    return f"That is no clear gain: ship {original}, or train longer."
  return f"Ship models/hardened, which has the weights after {epochs}."


def summary(results: store.Results, measure: str) -> str:
  made = results["saved_models"]["hardened"]
  if made["chosen"] is None:
    return (
      "With no images to validate on, hardening kept its last weights, and cannot tell "
      f"whether it helped. {_FIND_OUT}"
    )
  if not (changes := _changes(made)):  # An earlier release scored it too lightly.
    epochs = made["checks"][made["chosen"]]["epochs"]
    return (
      f"Hardening kept the weights after {epochs:.3g} epochs. Its checks cannot tell "
      f"how much that helped. {_FIND_OUT}"
    )
  (clean, robust), threat = changes, made["threat"]
  costs = _costs(made, results["data"]["class_names"], measure)
  under = "`adaptive`" if threat in _threat_text.BALLS else f"a search of {threat}"
  return (
    f"On the validation share, hardening took clean {measure} {_counted(clean)}, and "
    f"white-box {measure} under {under} {_counted(robust)}. "
    + _advice(made, clean, robust, bool(costs))
  )
