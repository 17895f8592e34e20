"""Exports a PyTorch module that is in memory, be it ordinary or TorchScript."""

import contextlib
import importlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from twinfuzz_jax import _errors, _plugins


def archive(module: Any, input_shape: Sequence[int], *, decompose: bool) -> io.BytesIO:
  """The module in inference mode, as `torch.export.save` writes it.

  Args:
    module: It is left as it was.
    input_shape: Height, width and channels.
    decompose: Whether PyTorch should first rewrite its operators as simpler ones.
  """
  torch = _plugins.optional("torch", "A PyTorch module", "torch")
  height, width, channels = input_shape
  like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
  example = like.new_zeros((2, channels, height, width))  # One would fix the size.
  file = io.BytesIO()
  try:
    with _in_inference(module):
      if isinstance(module, torch.jit.ScriptModule):
        program = _convert(torch, module, example)
      else:
        dynamic = torch.export.ShapesCollection()
        dynamic[example] = {0: torch.export.Dim.AUTO}
        program = torch.export.export(module, (example,), dynamic_shapes=dynamic)
      torch.export.save(_decomposed(program) if decompose else program, file)
  except Exception as error:  # The user's own code runs here.
    raise _errors.InputError(
      f"torch.export cannot trace {type(module).__name__} on images of shape "
      f"{tuple(input_shape)}: {str(error).strip().partition(chr(10))[0]} Check that "
      "the model takes this shape, `input_shape=(HEIGHT, WIDTH, CHANNELS)`, and "
      "that its forward does not branch on pixel values."
    ) from error
  return file


@contextlib.contextmanager
def _in_inference(module: Any) -> Iterator[None]:
  # Frozen TorchScript has no mode.
  modes = [(p, p.training) for p in module.modules() if hasattr(p, "training")]
  try:
    if modes:
      module.eval()
    yield
  finally:
    for part, training in modes:
      part.training = training


def _decomposed(program: Any) -> Any:
  with warnings.catch_warnings(action="ignore"):  # About PyTorch's own internals.
    program = program.run_decompositions()
  for node in program.graph.nodes:
    # This holds memory addresses, which would give each run another fingerprint.
    node.meta.pop("from_node", None)
  return program


def _convert(torch: Any, module: Any, example: Any) -> Any:
  """`torch.export` refuses TorchScript, for which PyTorch has a converter."""
  converter = importlib.import_module("torch._export.converter")
  # It warns of each unused counter and each axis of size one, which do no harm.
  log = logging.getLogger("torch._export.non_strict_utils")
  with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
    stack.callback(log.setLevel, log.level)
    log.setLevel(logging.ERROR)
    program = converter.TS2EPConverter(module, (example,)).convert()
  # The converter makes buffers of the parameters, which retraining would then skip.
  parameters = dict(module.named_parameters())
  for spec in program.graph_signature.input_specs:
    if spec.target in parameters:
      spec.kind = torch.export.graph_signature.InputKind.PARAMETER
      spec.persistent = None
      program.state_dict[spec.target] = torch.nn.Parameter(parameters[spec.target].data)
  return program
