"""Threats and their scores in words."""

from collections.abc import Mapping, Sequence

from twinfuzz_jax import store

BALLS = ("linf", "l2")
_FALLING = ("shot_noise", "contrast", "pixelate", "jpeg")  # Less of these is worse.
_MOST_LISTED = 3


def ball(norm: str, eps: float) -> str:
  levels = eps * 255
  exact = eps not in (0, 0.2, 0.4, 0.6, 0.8, 1) and abs(levels - round(levels)) < 1e-9
  size = f"{round(levels)}/255" if exact else f"{eps:g}"
  return f"{'Linf' if norm == 'linf' else 'L2'} eps {size}"


def amount(severity: float, unit: str) -> str:
  if unit.startswith("of "):
    return f"{100 * severity:.3g}% {unit}"
  if unit in ("quality", "standard deviation"):
    return f"a {unit} of {severity:.3g}"
  return f"{severity:.4g} {unit}".strip()


def describe(name: str, limit: float, unit: str) -> str:
  if name in BALLS:
    return ball(name, limit)
  return f"{name} {'down' if name in _FALLING else 'up'} to {amount(limit, unit)}"


def listed(items: Sequence[str]) -> str:
  return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def describe_all(found: Mapping[str, store.ThreatScores]) -> str:
  if len(found) > _MOST_LISTED:
    return f"{len(found)} threats"
  return listed([describe(name, t["limit"], t["unit"]) for name, t in found.items()])


def fall(found: store.ThreatScores) -> float:
  """What one random change at the limit costs."""
  return found["by_level"][0] - found["at_limit"]


def harm(entry: store.ModelScores, measure: str) -> list[str]:
  """Which changes hurt most, from what strength on, and which hardly do."""
  every = entry.get("threats", {})
  if not (found := {name: t for name, t in every.items() if name not in BALLS}):
    return []
  order = sorted(found, key=lambda name: -fall(found[name]))
  worst = [name for name in order[:_MOST_LISTED] if fall(found[name]) >= 0.01]
  if not worst:
    return [f"Within its limit, no change costs as much as a point of {measure}."]
  costs = [
    f"{name} ({100 * found[name]['at_limit']:.1f}% at "
    f"{amount(found[name]['limit'], found[name]['unit'])})"
    for name in worst
  ]
  lines = [f"What hurts most is {listed(costs)}."]
  onsets = [
    f"{name} near {amount(float(f'{onset:.2g}'), found[name]['unit'])}"
    for name in worst
    if (onset := found[name]["five_points_at"]) is not None
  ]
  if onsets:
    lines.append(
      f"{measure.capitalize()} has fallen by five points under {listed(onsets)}."
    )
  if mild := [name for name in order[len(worst) :] if fall(found[name]) < 0.02]:
    lines.append(f"It loses under two points to {listed(mild)}.")
  return lines


def table(entry: store.ModelScores) -> list[list[str]]:
  """A row for each threat, for the terminal: the most harmful first."""
  found = entry.get("threats", {})
  head = ["", "images", *(f"level {i}" for i in range(6)), "worst case"]
  return [head] + [
    [
      name,
      f"{t['images']:,}",
      *(f"{100 * v:.1f}%" for v in (*t["by_level"], t["worst_case"])),
    ]
    for name, t in sorted(found.items(), key=lambda item: -fall(item[1]))
  ]
