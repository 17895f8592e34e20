"""A flag's declaration, and flag values that refuse to be read out of turn."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
Given = dict[str, Any]  # Parsed values by flag name, for those that were given.


class InKey(enum.Enum):
  """Which stages' keys hold a flag. A key tells whether a stage is still current."""

  WHERE_READ = enum.auto()
  EVERY = enum.auto()
  # It shapes the data or the model, and so acts only through their fingerprints.
  # Every key holds it so that a refusal can name it.
  SHAPING = enum.auto()


@dataclasses.dataclass
class Flag(Generic[T]):
  """All that there is to know about one flag. `Settings` declares each once.

  Attributes:
    parse: From text to value; None for a switch.
    everyday: `--help` lists it first.
    inherited: Later commands in the directory take its value. If not, it steers one
      command and must have no bearing on results.
    local_to: These commands use a value of their own, and pass none on.
    follows: A new value of one of these flags discards this one's inherited value.
    of_model: It describes --model, also one that `evaluate` brings from outside.
    omit_unset: Keys hold it only when it is set, since release 0.1 did not have it.
    part_of: Another flag, whose value in a key covers this one too.
    computed: Its default depends on the data, model or device. A directory keeps the
      value that it first used.
    names_contents: It names data, weights or code, and keys hold their fingerprint.
  """

  default: T
  parse: Callable[[str], T] | None
  commands: tuple[str, ...]
  help: str
  _: dataclasses.KW_ONLY
  everyday: bool = False
  inherited: bool = True
  local_to: tuple[str, ...] = ()
  follows: tuple[str, ...] = ()
  of_model: bool = False
  in_key: InKey = InKey.WHERE_READ
  omit_unset: bool = False
  part_of: str | None = None
  computed: bool = False
  names_contents: bool = False
  name: str = dataclasses.field(init=False)

  def __set_name__(self, owner: type, name: str) -> None:
    self.name = name.removesuffix("_")  # `from` is a keyword.

  def __get__(self, values: "Values", owner: type) -> T:
    readable, name = values.readable, self.part_of or self.name
    if readable is not None and name not in readable and self.inherited:
      raise AssertionError(
        f"--{self.name} is read by a stage whose key lacks it, so a change of the flag "
        "would reuse stale results. Add it to the key."
      )
    return values.given.get(self.name, self.default)


class Values:
  """Flag values as attributes: those given, else the defaults."""

  def __init__(self, given: Mapping[str, Any]) -> None:
    self.given: Given = dict(given)
    self.readable: frozenset[str] | None = None  # None for all.

  def only(self, names: Iterable[str]) -> Self:
    """The same values, of which no others may be read if they bear on results."""
    view = copy.copy(self)
    view.readable = frozenset(names)
    return view
