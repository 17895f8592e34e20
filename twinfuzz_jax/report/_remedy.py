"""The command that would mend what a scan has found."""

import shlex

from twinfuzz_jax.report import _threat_text
from twinfuzz_jax.store import Results

_OF_MODEL = ("mean", "std", "channel_order", "definition")
_OF_DATA = (
  *("dataset", "test_dataset", "test_domain", "labels", "class_names", "layout"),
  *("image_size", "resize", "crop_fraction", "test_size"),
)


def command(results: Results, name: str) -> str | None:
  """For the user's own model, if it has weights to train and labels to train on."""
  config = results["config"]
  if name != "model" or config["black_box"] or not results["data"]["labelled"]:
    return None
  kept = ("model", *_OF_MODEL, *_OF_DATA, "level", "seed")
  # Flags are taken as they were typed, the latest of each.
  typed = {
    argument[2:].partition("=")[0]: argument
    for each in results["commands"]
    for argument in each[1:]
  }
  if config["test_dataset"] == config["dataset"]:  # Training must hold some out.
    typed.pop("test_dataset", None)
    typed["dataset"] = f"--dataset={config['dataset']}"
  threats = [
    each
    for each in config["threats"] or ()
    if each.partition("=")[0] not in _threat_text.BALLS
  ]
  flags = [typed[flag] for flag in kept if flag in typed]
  flags.append(f"--threats={','.join(threats or config['threats'])}")
  return shlex.join(["twinfuzz", "harden", *flags])
