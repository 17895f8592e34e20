"""Recognises failures of the machine, whichever library reports them."""

import errno
import os
import tempfile
from collections.abc import Iterator

_FULL = "The disk is full{where}. Free some space."
_UNWRITABLE = "Cannot write{where}: {reason}. Choose a place that can be written to."
_HOST_MEMORY = (
  "This machine ran out of memory. Lower --chunk_size, which loses no work; or use "
  "fewer or smaller images, with --train_size, --test_size or --image_size."
)
_DEVICE_MEMORY = (
  "The device ran out of memory. Try a lower --chunk_size, which loses no work. If 1 "
  "is still too much, lower --batch_size for fuzzing, or --train_batch_size for "
  "training a model with BatchNorm; that stage then starts again."
)
_MESSAGES = {
  errno.ENOSPC: _FULL,
  errno.EDQUOT: "Your disk quota is used up{where}. Free some space.",
  errno.EFBIG: "A file has reached the size limit{where}. Raise it: see `ulimit -f`.",
  errno.EROFS: _UNWRITABLE,
  errno.ENOMEM: _HOST_MEMORY,
  errno.EMFILE: "Too many files are open. Raise the limit: see `ulimit -n`.",
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
  while error:
    yield error
    error = error.__cause__


def _where(error: BaseException) -> str:
  if not isinstance(name := getattr(error, "filename", None), str | os.PathLike):
    return ""
  temporary = os.fspath(name) == tempfile.tempdir
  return f" at {name}{' (TMPDIR sets that folder)' * temporary}"


def explain(error: BaseException) -> str | None:
  """The cause and remedy, if the machine is to blame for `error` or for its cause."""
  for each in _chain(error):
    text = str(each)
    if isinstance(each, MemoryError) or "std::bad_alloc" in text:
      return _HOST_MEMORY
    for number, message in _MESSAGES.items():
      # Libraries in C++ pass on only the system's words, not its number.
      reason = os.strerror(number)
      if getattr(each, "errno", None) == number or reason in text:
        return message.format(where=_where(each), reason=reason.lower())
    if isinstance(each, RuntimeError | ValueError) and (
      "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
    ):
      return _DEVICE_MEMORY
  if isinstance(error, PermissionError):  # Readers give their own message.
    return _UNWRITABLE.format(where=_where(error), reason="permission denied")
  return None
