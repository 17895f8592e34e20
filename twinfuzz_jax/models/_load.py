"""Opens a trained model from whatever names it."""

import os
import pathlib

from twinfuzz_jax import _errors
from twinfuzz_jax.models import _builtin, _classifier, _folder


def load(name: str | os.PathLike[str]) -> _classifier.Classifier:
  """Opens a model folder, such as `WORKDIR/models/retrained`."""
  path = pathlib.Path(name).expanduser()
  if (path / _folder.DESCRIPTION).exists():
    return _folder.load(path)
  if not path.exists():
    choices = [*_builtin.ARCHITECTURES, "the path of a trained model"]
    raise _errors.unknown("model", str(name), choices)
  inside = sorted(p.parent for p in path.glob(f"models/*/{_folder.DESCRIPTION}"))
  raise _errors.InputError(
    f"{path} is not a model folder: it has no {_folder.DESCRIPTION}. Name a folder "
    f"such as {inside[0] if inside else 'WORKDIR/models/resistant'}."
  )


def trained_on(name: str | os.PathLike[str]) -> list[str]:
  """The sources of the data that this package has trained the named model on."""
  path = pathlib.Path(name).expanduser()
  if not (path / _folder.DESCRIPTION).exists():
    return []
  return _folder.describe(path).get("trained_on", [])
