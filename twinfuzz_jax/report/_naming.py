"""Gives the user's own model one name in every report."""

from typing import Any

from twinfuzz_jax import store

# The keys of `results.json` whose value is a model's name, and those indexed by one.
_NAMES = ("subject", "model", "source", "start")
_BY_NAME = ("models", "saved_models")


def for_readers(results: store.Results) -> store.Results:
  """The results with the user's model called `model`.

  Once it has a twin, a directory stores it as `vulnerable` or `resistant`.
  """
  shown = results.get("subject_shown_as")
  if shown is None or shown == (stored := results["subject"]):
    return results

  def name(value: Any) -> Any:
    return shown if value == stored else value

  def renamed(value: Any, key: str = "") -> Any:
    if isinstance(value, dict) and key != "config":
      return {
        name(k) if key in _BY_NAME else k: renamed(each, k) for k, each in value.items()
      }
    if key == "evaluations":
      return [renamed(each) for each in value]
    return name(value) if key in _NAMES else value

  return renamed(results)
