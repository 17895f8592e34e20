"""The form of `results.json`, and of the stages' results that it is made from.

Accuracies are fractions. Keys that an earlier release did not write are `NotRequired`.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from twinfuzz_jax.evaluation import Verdict

Versions = dict[str, str | int]  # Of the libraries, with the backend and its devices.
Interval = Sequence[float]  # Its two ends, at 95%.
Method = dict[str, Any]  # An attack's `name` and its settings.


class Bits(TypedDict):
  """A flag for each image, packed small enough for the manifest."""

  size: int
  bits: str


class HardeningCheck(TypedDict):
  epochs: float
  seconds: float
  clean: float
  white_box: float


class Counts(TypedDict):
  """Of so many `images`, those right `before`, and those then `lost` and `gained`."""

  images: int
  before: int
  lost: int
  gained: int


class HardeningGains(TypedDict):
  """The best checkpoint, after so many `epochs`, beside the starting weights."""

  epochs: float
  clean: Counts
  white_box: Counts


class RoundScores(TypedDict):
  """On the validation share. Only a real round, not the start, has cases."""

  clean: float
  transfer: float
  white_box: float
  found: NotRequired[int]
  chosen: NotRequired[int]
  fol: NotRequired[list[float]]  # Its quantiles among the cases found.


class SavedModel(TypedDict, total=False):
  """How a model under models/ was made. Which keys it has depends on that."""

  trained: bool
  start: str  # The model that it was fine-tuned from.
  tunings: int
  cases: int
  rounds: list[RoundScores]
  floors: dict[str, float]
  met: bool | None
  hardener: str
  threat: str
  checks: list[HardeningCheck]
  gains: HardeningGains | None
  chosen: int | None
  collapsed: bool
  vanished: list[int]  # Classes that hardening all but lost.
  min_clean: float | None


class TransferSet(TypedDict):
  source: str
  sha256: str
  size: int
  attacks: list[Method]
  unprojected: list[str]
  median_distance: dict[str, float]
  warnings: NotRequired[list[str]]


class ThreatScores(TypedDict):
  """Accuracy under one threat."""

  unit: str
  limit: float
  images: int
  worst_case: float  # Under a search within the limit,
  draws: int | None  # which tried up to so many changes besides the levels.
  levels: list[Any]  # The severity of levels 0 to 5, or None if it is infinite,
  by_level: list[float]  # and the accuracy under one random change of each.
  at_limit: float  # Likewise at the limit.
  five_points_at: float | None  # The severity at which that has fallen by five points.


class Curve(TypedDict):
  """Accuracy against eps, from the smallest eps that broke each attacked image."""

  eps: list[float]
  accuracy: list[float]
  size: int
  norm: NotRequired[str]
  median: NotRequired[float | None]  # Of the images that are right when clean.
  by_image: NotRequired[list[float | None]]  # 0 if wrong when clean; None if unbroken.


class ScoreDetails(TypedDict):
  """What a scoring stage hands on to `results.json` unchanged."""

  per_class: list[float | None]
  per_class_white_box: list[float | None]
  # Under one random change, as the mean over the threats and their levels.
  per_class_changed: NotRequired[list[float | None] | None]
  class_sizes: NotRequired[list[int]]
  confusions: NotRequired[list[list[int]]]  # (label, wrong class, images) when clean.
  complete: NotRequired[bool]  # Of a scan: it has tried every threat on every image.
  broken: dict[str, int]  # Images, by the first attack that broke them.
  by_eps: Curve | None  # None if no ball was among the threats.
  threats: NotRequired[dict[str, ThreatScores]]
  bad_gradients: int
  warnings: list[str]
  attacks: list[Method]


class ScoreStage(ScoreDetails):
  clean: Bits
  white_box: dict[str, Bits]
  rows: NotRequired[list[int]]  # Of the attacked images, in the split as stored.
  # By threat, the worst case under a scan's own search, on all that it reached.
  probed: NotRequired[dict[str, Bits]]
  stand_ins: NotRequired[list[int]]  # Without labels: what stood in, for `clean`.


class CasesScore(TypedDict):
  correct: int
  size: int
  file: str
  right: NotRequired[Bits]  # Only in the stage's own result.
  accuracy: NotRequired[float | None]


class Intervals(TypedDict):
  clean: Interval
  transfer: dict[str, Interval] | None
  white_box: dict[str, Interval]


class Sizes(TypedDict):
  clean: int
  transfer: int | None
  white_box: int


class ModelScores(ScoreDetails):
  """One evaluation of one model."""

  model: str
  suite: str
  split: str
  path: str | None
  eps: NotRequired[float]  # With `norm`, only if they are not the directory's.
  norm: NotRequired[str]
  clean: float
  transfer: dict[str, float] | None  # By attack.
  # By attack or threat, and their `worst_case`: None if nothing was attacked.
  white_box: dict[str, Any]
  intervals: Intervals
  sizes: Sizes
  transfer_set: TransferSet | None
  transfer_reason: NotRequired[str]
  cases: NotRequired[CasesScore]


class Difference(TypedDict):
  difference: float
  interval: Interval


class Gain(TypedDict):
  clean: Difference
  transfer: dict[str, Difference] | None
  white_box: dict[str, Difference]


class ComparedScore(Difference):
  """A score, or a class's clean accuracy, beside the baseline's."""

  score: str
  verdict: Verdict
  images: int
  before: float
  after: float
  classes: list[str]  # Those that lost most images, with their numbers.
  newly_wrong: list[str]  # Files, or rows as stored.


class Comparison(TypedDict):
  """The latest `evaluate` beside its --baseline."""

  workdir: str
  model: str
  max_drop: float
  verdict: Verdict
  compared: list[str]
  left_out: list[str]  # Scores that only one of the two has, on such terms.
  unmatched: dict[str, str]  # Those of them that leave the gate undecided, and why.
  scores: list[ComparedScore]
  falls: list[ComparedScore]  # The scores and classes that failed.


class JudgedFloor(TypedDict):
  flag: str
  eps: float | None  # Only where there were several.
  verdict: Verdict
  correct: int
  images: int


class Gate(TypedDict):
  """The verdict of the latest `evaluate`, over its floors and its --baseline."""

  model: str
  verdict: Verdict
  floors: list[JudgedFloor]
  to_settle: list[str]


class Coverage(TypedDict):
  parameter: float | None
  cases: float
  origins: float


class Exported(TypedDict):
  tried: int
  survived: int


class Fuzzing(TypedDict):
  """The fields of `fuzzing.Stats`, what was fuzzed, and the stages around it."""

  candidates: int
  seeds: int
  steps: int
  mutations: int
  queued: int
  cases: int
  faults: int
  new_faults: int
  origins_broken: int
  pairs_confused: int
  mean_ssim: float | None
  mean_distance: float | None
  max_distance: float | None
  seconds: float
  seed_seconds: float
  compile_seconds: float
  waiting_seconds: float
  stopped_by: str
  thresholds: dict[str, float]
  candidates_removed: dict[str, int]
  mutants_removed: dict[str, int]
  confusions: list[list[int]]
  timeline: list[list[float]]
  stalled_after: NotRequired[float | None]
  seeds_tried: NotRequired[int]
  fuzzer: str
  subject: str
  seed_split: str
  seed_attack: list[Method]
  bounded: bool
  remedies: dict[str, str]
  threat: NotRequired[str]
  warnings: NotRequired[list[str]]
  prepared: NotRequired[dict[str, float]]
  coverage: NotRequired[dict[str, Coverage]]
  exported: NotRequired[Exported]


class Ranking(TypedDict):
  method: str
  inputs: int
  split: str | None
  file: str | None
  sha256: str
  queries: int | None
  facts: dict[str, Any]
  metrics: dict[str, Any] | None  # The fields of `selection.Assessment`.


class Data(TypedDict):
  image_shape: Sequence[int]
  class_names: Sequence[str]
  labelled: bool
  train: int
  validation: int
  test: int
  test_sha256: str
  test_is_held_out: bool


class Preprocessing(TypedDict):
  """What the latest command's model under test is given."""

  mean: Sequence[float]
  std: Sequence[float]
  channel_order: str
  resize: str | None  # With `crop_fraction`; None for arrays that keep their size.
  crop_fraction: float


class StageSummary(TypedDict):
  seconds: float
  kernel: str | int
  versions: NotRequired[Versions]


class Results(TypedDict):
  """A work directory's `results.json`. docs/commands.md explains its keys."""

  format_version: int
  config: dict[str, Any]  # By flag.
  settings_used: NotRequired[list[str]]  # Those of the flags that its stages read.
  versions: Versions
  commands: list[list[str]]
  data: Data
  preprocessing: NotRequired[Preprocessing | None]  # None for a black box.
  contents: NotRequired[str]
  subject: str
  subject_shown_as: NotRequired[str]  # "model", if it is the user's own.
  saved_models: dict[str, SavedModel]
  fuzz: Fuzzing | None
  ranking: Ranking | None
  models: dict[str, ModelScores]
  gain_over_control: Gain | None
  baseline: NotRequired[Comparison]
  gate: NotRequired[Gate]
  evaluations: list[ModelScores]
  warnings: list[str]
  stages: dict[str, StageSummary]
