"""Tells the owner of a PyTorch file that is not an export how to make one.

The lines to write depend on what the file holds. Its pickle is only listed, opcode by
opcode, to find that out; nothing in it is run.
"""

import contextlib
import io
import itertools
import pathlib
import pickletools
import zipfile

from twinfuzz_jax import _errors

EXPORT_LINES = """

  example = torch.rand(2, 3, 224, 224)  # Your channels, height and width.
  program = torch.export.export(model.eval(), (example,))
  torch.export.save(program, "model.pt2")
"""
_MAX_PICKLE = 2**24  # Bytes. Tensors lie outside the pickle, so it is small.
# Where training scripts usually put the weights in a checkpoint.
_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# What `torch.load(weights_only=True)` accepts comes from these modules.
_PLAIN = ("collections", "torch", "torch._utils")


def _listing(path: pathlib.Path) -> list[tuple[str, str]]:
  """The opcodes of the saved object, with their text; none if it is not a pickle."""
  with contextlib.suppress(Exception):  # Any other file gets the general advice.
    if zipfile.is_zipfile(path):
      with zipfile.ZipFile(path) as archive:
        name = next(n for n in archive.namelist() if n.endswith("/data.pkl"))
        stream = io.BytesIO(archive.open(name).read(_MAX_PICKLE))
    else:
      with path.open("rb") as file:
        stream = io.BytesIO(file.read(_MAX_PICKLE))
      for _ in range(3):  # The old format begins with three pickles of its own.
        list(itertools.islice(pickletools.genops(stream), 100))
    return [(op.name, str(text)) for op, text, _ in pickletools.genops(stream)]
  return []


def _loading_lines(path: pathlib.Path, listing: list[tuple[str, str]]) -> list[str]:
  texts = {text for op, text in listing if "UNICODE" in op}
  modules = {text.partition(" ")[0] for op, text in listing if op == "GLOBAL"}
  is_dict = [op for op, _ in listing[1:2]] == ["EMPTY_DICT"]
  key = next((f"[{key!r}]" for key in _KEYS if is_dict and key in texts), "")
  safe = modules <= {*_PLAIN}
  load = f"torch.load({str(path)!r}, map_location='cpu', weights_only={safe}){key}"
  lines = [] if safe else ["# This runs code in the file. Do it only if you trust it."]
  if "_modules" in texts:  # A whole module, whose class must be importable.
    return [*lines, f"model = {load}"]
  lines += [f"weights = {load}"]
  if any(text.startswith("module.") for text in texts):  # From DataParallel.
    lines += ["weights = {k.removeprefix('module.'): v for k, v in weights.items()}"]
  build = "model = MyModel()  # Build it as you did for training."
  return [*lines, build, "model.load_state_dict(weights)"]


def not_exported(path: pathlib.Path) -> _errors.InputError:
  """The refusal of a state dict, a checkpoint, a pickled module or TorchScript."""
  listing = _listing(path)
  if any(op == "GLOBAL" and text.startswith("__torch__") for op, text in listing):
    return _errors.InputError(
      f"{path} is TorchScript, which is code, and code is never run from a file. If "
      "you trust it, put these lines in my_model.py, and give `model='my_model:load'` "
      "with `input_shape=(HEIGHT, WIDTH, CHANNELS)`:\n\n  import torch\n\n"
      "  def load():\n"
      f"    return torch.jit.load({str(path)!r}, map_location='cpu')\n"
    )
  lines = "\n  ".join(_loading_lines(path, listing))
  return _errors.InputError(
    f"{path} is not a torch.export file. A state dict or a checkpoint holds weights "
    "without the model's structure, and a pickled model is never opened, since it can "
    "run code. Export the model with PyTorch 2.9 or later, then name model.pt2:\n\n"
    f"  {lines}{EXPORT_LINES[1:]}\nOr name a module:function that returns the model "
    "with its weights loaded."
  )
