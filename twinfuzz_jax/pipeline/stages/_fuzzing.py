"""The stages that find cases."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from twinfuzz_jax import (
  _errors,
  _files,
  _plugins,
  attacks,
  data,
  fuzzing,
  repair,
  report,
  store,
  threats,
)
from twinfuzz_jax._runtime import _progress, _resume
from twinfuzz_jax.pipeline.engine import RESISTANT, VULNERABLE, Job, Stage, hashed
from twinfuzz_jax.pipeline.settings import as_flags
from twinfuzz_jax.pipeline.stages import _found_cases, _scored_images, _training

GALLERY, _PREPARED = "stages/gallery.npz", "stages/prepared"
_METHOD = ("vulnerable", "fuzzer", "fuzzer_args")
_THREAT = ("eps", "norm", "threats")
_SEEDS = ("seed_attack", "attack_args", "seed_cases", "num_seeds", "correct_only")
_LIMITS = ("num_cases", "max_seconds", "max_mutations", "cases_per_seed", "batch_size")
_COVERED = ("attacks",)  # It decides only whether --attack_args is the seed attack's.
_CACHES_KEPT = 4  # In a sweep. A large one lies in a temporary file.


def _seed_rows(job: Job) -> np.ndarray:
  """For each of --seed_cases, its origin's position in the seed split, or -1."""
  s = job.settings
  rows = job.methods.seed_cases.rows_in(job.inputs.stored_split(s.seed_split))
  if len(rows) and rows.max() < 0:
    raise _errors.InputError(
      f"No origin of {s.seed_cases} lies in the {s.seed_split} split of this data. "
      "Give the --dataset and --seed_split that the cases were made from."
    )
  return rows


def _starting_images(job: Job) -> tuple[data.Split, np.ndarray | None]:
  """The clean images to start from, and any stored candidates for them."""
  split = job.inputs.split(job.settings.seed_split)
  if not job.settings.seed_cases:
    return split, None
  rows, images = _seed_rows(job), job.methods.seed_cases.split.stored.pixels
  return split[rows[rows >= 0]], images if (rows >= 0).all() else images[rows >= 0]


def _check(job: Job) -> None:
  """Shows, before any training, what would stop the fuzzer."""
  methods = job.methods
  if job.settings.seed_split == "train":
    job.inputs.require_training_images()
  else:
    _scored_images.split_name(job, whole_if_unseen=False)
  methods.fuzzer.check(job.inputs.model)
  fuzzing.check_threat(methods.fuzzer, methods.threat)
  for attack in methods.seed_attack:
    attacks.check_threat(attack, methods.threat)
  if job.settings.seed_cases:
    threats.require_ball(methods.threat, "--seed_cases")


def _trace_plug_in(job: Job) -> None:
  """Traces a user's fuzzer, so that its mistakes show before any training."""
  methods, model = job.methods, job.inputs.model
  if _plugins.is_reference(job.settings.fuzzer) and not methods.fuzzer.prepare:
    one = job.inputs.dataset.train[:1].with_labels(np.zeros(1))
    twin = model if methods.fuzzer.needs_twin or job.has(VULNERABLE) else None
    options = dataclasses.replace(methods.options, correct_only=False)
    fuzzing.Campaign(
      methods.fuzzer, model, one, methods.threat, options, vulnerable=twin
    ).trace()


def _shared_candidates(
  job: Job, subject: str, twin: str, seed: int
) -> fuzzing.CandidateCache | None:
  """In a sweep, the cache of cells that attack the same images in the same way."""
  if (caches := job.candidates) is None:
    return None
  methods, split = job.methods, job.inputs.split(job.settings.seed_split)
  name = hashed(
    [
      job.keys.of(*_THREAT, "seed_attack", "attack_args"),
      {n: job.fingerprints.model(job.model(n)) for n in (subject, twin) if n},
      [split.fingerprint(), seed, methods.fuzzer.bounded, methods.options.chunk_size],
    ]
  )["sha256"]
  caches[name] = caches.pop(name, fuzzing.CandidateCache())  # It is now the latest.
  if len(caches) > _CACHES_KEPT:
    del caches[next(iter(caches))]
  return caches[name]


def _find(job: Job, subject: str, twin: str, number: int) -> dict[str, Any]:
  """Runs a round's campaign into its file of cases; returns its statistics."""
  methods, (split, starts) = job.methods, _starting_images(job)
  seed = repair.seed_of_round(job.settings.seed, number)
  if job.workdir.first_release:  # Its checkpoints were made with these seeds.
    seed = job.settings.seed + number - 1
  campaign = fuzzing.Campaign(
    methods.fuzzer,
    job.model(subject),
    split,
    methods.threat,
    dataclasses.replace(methods.options, seed=seed),
    vulnerable=job.model(twin) if twin == VULNERABLE else None,
    resistant=job.model(twin) if twin == RESISTANT else None,
    starts=starts,
    prepared=store.read_prepared(job.path(_PREPARED))
    if methods.fuzzer.prepare
    else None,
    candidates=_shared_candidates(job, subject, twin, seed),
  )
  with _resume.loop("fuzzing") as slot:
    campaign.restore(slot.restore(campaign.state()))
    steps = iter(campaign)
    like = next(steps).arrays()
    shards = store.Shards(job.unfinished / "cases", like, campaign.stats.cases)
    for cases in steps:
      shards.append(cases.arrays())
      slot.offer(campaign.state)
  shards.join(job.path(store.cases_file(number)), methods.threat_name)
  return dataclasses.asdict(campaign.stats)


def _fuzz(job: Job, subject: str, twin: str) -> store.Fuzzing:
  inputs, methods = job.inputs, job.methods
  warnings: list[str] = []
  with _progress.noting_warnings(warnings):
    stats: Any = _find(job, subject, twin, 1)
  split, classes = inputs.stored_split(job.settings.seed_split), inputs.class_names
  gallery = report.Picker(split)
  with store.faults_writer(job.path(store.FAULTS), classes, split.stored.names) as add:
    for cases in store.blocks_of_cases(job.path(store.CASES)):
      add(cases)
      gallery.add(cases)
  with _files.atomic(job.path(GALLERY)) as partial:
    np.savez(partial, allow_pickle=False, **gallery.arrays())
  filters = fuzzing.filters_of(methods.fuzzer)
  return stats | {
    "fuzzer": job.settings.fuzzer,
    "threat": methods.threat_name,
    "subject": subject,
    "seed_split": job.settings.seed_split,
    "seed_attack": job.fingerprints.attacks(methods.seed_attack),
    "bounded": methods.fuzzer.bounded,
    "warnings": warnings,
    "remedies": {name: as_flags(found.remedy) for name, found in filters.items()},
  }


def _prepare(job: Job, subject: str) -> dict[str, float]:
  prepare, train = job.methods.fuzzer.prepare, job.inputs.split("train")
  assert prepare
  prepared = prepare(job.model(subject), train, job.settings.seed)
  store.write_prepared(job.path(_PREPARED), prepared)
  return {
    k: float(v) for k, v in prepared.items() if isinstance(v, float | np.floating)
  }


def add_fuzzing(job: Job) -> None:
  _check(job)
  s, fuzzer = job.settings, job.methods.fuzzer
  paired = job.inputs.trains_twins or s.vulnerable or fuzzer.needs_twin
  if paired:
    _training.add_twins(job)
  subject = job.subject
  twin = (VULNERABLE if subject == RESISTANT else RESISTANT) if paired else ""
  if s.seed_cases and (outside := int((_seed_rows(job) < 0).sum())):
    job.inputs.warnings.append(
      f"{outside} of --seed_cases are left out: their origins are held out or not in "
      f"the {s.seed_split} split."
    )
  if not job.has("fuzz"):
    _trace_plug_in(job)

  own = {name: job.fingerprints.model(model) for name, model in fuzzer.given.items()}
  if fuzzer.prepare:
    key, run = (
      job.keys.of(*_METHOD, **own),
      functools.partial(_prepare, subject=subject),
    )
    job.add(Stage("prepare", "Preparing the fuzzer", key, run, [subject], [_PREPARED]))
  split = ("seed_split", *(["test_dataset"] if s.seed_split == "test" else []))
  job.add(
    Stage(
      "fuzz",
      f"Fuzzing with {s.fuzzer}",
      job.keys.of(*_METHOD, *_THREAT, "bfloat16", *split, *_SEEDS, *_LIMITS, **own),
      functools.partial(_fuzz, subject=subject, twin=twin),
      after=[subject, twin, "prepare"],
      outputs=[store.CASES, store.FAULTS, GALLERY],
      covered=_COVERED,
    )
  )
  _found_cases.add(job, subject)


def add_later_round(
  job: Job, number: int, subject: str, due: Callable[[], bool]
) -> str:
  """Plans and names the fuzzing of a retrained model, with round one's settings."""
  name, twin = f"fuzz{number}", VULNERABLE if job.has(VULNERABLE) else ""
  job.add(
    Stage(
      name,
      f"Round {number}: fuzzing",
      job.keys.of(),
      functools.partial(_find, subject=subject, twin=twin, number=number),
      after=[subject, twin, "prepare", "fuzz"],
      outputs=[store.cases_file(number)],
      due=due,
      covered=_COVERED,
    )
  )
  return name
