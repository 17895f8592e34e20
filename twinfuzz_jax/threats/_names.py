"""Threats by the names that flags use."""

from collections.abc import Sequence

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.threats import _camera, _geometry, _graded, _threat
from twinfuzz_jax.threats._threat import Threat

_DEFAULT_LEVEL = 3
_IN_DEGREES = {"rotation": _geometry.rotation, "spatial": _geometry.spatial}
NAMES = (*_camera.KINDS, *_IN_DEGREES)


def built_in(
  name: str,
  image_shape: Sequence[int],
  *,
  level: int | None = None,
  limit: float | None = None,
) -> Threat:
  """A threat of the catalogue, such as "blur" or "jpeg", for images of this shape.

  Args:
    name: One of `camera`'s, or "spatial".
    image_shape: `(H, W, C)`. Small images have milder levels than large ones.
    level: How far it goes, from 1 to 5; by default 3, and 5 for "spatial".
    limit: In place of a level: a severity, in the threat's own unit.

  Example:
    >>> threat, image = threats.built_in("jpeg", (32, 32, 3)), jnp.ones((32, 32, 3))
    >>> float(threat.severity(image, threat.project(image, {"level": 5.0})))
    58.0
  """
  shape = tuple(image_shape)
  if name not in NAMES:
    raise _errors.unknown("threat", name, [*NAMES, "camera", "module:factory"])
  if name == "colour" and shape[-1] != 3:
    raise _errors.InputError("The threat colour needs images of three channels.")
  if level is None:
    level = _threat.LEVELS if name == "spatial" else _DEFAULT_LEVEL
  _errors.check_number("level", level, 0, _threat.LEVELS, whole=True)
  if make := _IN_DEGREES.get(name):
    return _threat.at_levels(make())[level] if limit is None else make(limit)
  if limit is None:
    return _graded.Graded(float(level), _camera.KINDS[name], shape)
  return _graded.Graded.up_to(limit, _camera.KINDS[name], shape)


def camera(
  image_shape: Sequence[int], *, level: int | None = None
) -> dict[str, Threat]:
  """What a camera does to images: noise, blur, light, encoding and framing, by name.

  Example:
    >>> len(threats.camera((32, 32, 3))), "colour" in threats.camera((28, 28, 1))
    (16, False)
  """
  absent = ("spatial", *(["colour"] if image_shape[-1] != 3 else []))
  return {n: built_in(n, image_shape, level=level) for n in NAMES if n not in absent}


def named(
  name: str, image_shape: Sequence[int], level: int | None, limit: float | None
) -> Threat:
  """A built-in threat, or a `module:factory`, which is given any `limit`."""
  if not _plugins.is_reference(name):
    return built_in(name, image_shape, level=level, limit=limit)
  # Any object may come back: `check` says best what a threat lacks.
  plug_ins = _plugins.Registry[Threat]("threat", object, {})
  return plug_ins.build(name, {}, *([] if limit is None else [limit]))
