"""Plain values as an array, so that a run's counters can lie in its saved state."""

import json
from typing import Any

import numpy as np


def pack(value: object) -> np.ndarray:
  return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack(array: np.ndarray) -> Any:
  return json.loads(array.tobytes())
