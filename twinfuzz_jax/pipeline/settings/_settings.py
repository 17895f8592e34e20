"""Every setting, defined once. Imports no JAX, so that `--help` is quick."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from twinfuzz_jax import _resize
from twinfuzz_jax.pipeline.settings import _values as v

COMMANDS = {
  "run": "Train the twins, fuzz, retrain, harden, score and write a report.",
  "train": "Train the vulnerable and the resistant twin.",
  "fuzz": "Find cases, training the twins first if they are missing.",
  "retrain": "Fine-tune on cases; --cases=none trains the control.",
  "harden": "Train on mutants of the live model, until it withstands fresh attacks.",
  "evaluate": "Score a model, or all of a work directory's.",
  "prioritize": "Rank inputs, likely faults first, without reading their labels.",
  "sweep": "Run a grid of flags and seeds from a TOML file.",
  "compare": "Pool runs over their seeds into tables and plots.",
}
OPERANDS = {"sweep": "FILE", "compare": "WORKDIR ..."}  # What follows these commands.
STAGED = _ALL = tuple(name for name in COMMANDS if name not in OPERANDS)
_TRAINING = ("run", "train", "fuzz", "retrain", "harden", "prioritize")
_FUZZING = ("run", "fuzz")
_RETRAINING = ("run", "retrain")
_HARDENING = ("run", "harden")
_SHARED = tuple(name for name in _ALL if name != "prioritize")
_SCORING = ("run", "evaluate")
GATES = ("min_clean", "min_transfer", "min_white_box")
# These steer one command, and no later one inherits them.
PASSING = (
  "workdir",
  "from",
  "reuse",
  "dry_run",
  "share",
  "by",
  "control",
  "tensorboard",
  "quiet",
  "chunk_size",
  "coordinator",
  "num_processes",
  "process_id",
  "detect_cluster",
)


@dataclasses.dataclass(frozen=True)
class Flag:
  default: Any
  parse: Callable[[str], Any] | None  # None for a switch.
  commands: tuple[str, ...]
  help: str
  everyday: bool = False


# fmt: off
FLAGS = {
  "workdir": Flag(None, v.path, tuple(COMMANDS),
    "Where results go; the same command resumes it. Default: a new folder in runs/, "
    "which a sweep names after its file.",
    everyday=True),
  "from": Flag(None, v.path, _ALL,
    "Start from this work directory's settings, reusing each stage that still "
    "matches."),
  "reuse": Flag(None, v.path, (*_ALL, "sweep"),
    "A folder of work directories, or of sweeps. A stage that one has made from the "
    "same settings and inputs is copied. Default for a sweep: its own folder."),
  "dataset": Flag("sample", v.name_or_path("sample"), _ALL,
    "A folder, a file or a TFDS name; `sample` is the bundled part of Fashion-MNIST.",
    everyday=True),
  "test_dataset": Flag(None, v.name_or_path("sample"), _ALL,
    "Score on this set instead. Of a lone split, a fixed fifth is held out."),
  "train_size": Flag(None, v.whole(1), _ALL,
    "Use the first so many training images."),
  "test_size": Flag(None, v.whole(1), _ALL,
    "Use the first so many test images."),
  "test_domain": Flag(None, str, _ALL,
    "In a domain/class tree, the domain to score on."),
  "labels": Flag(None, v.path_or_none, _ALL,
    "A CSV or TSV table with each picture's file name and class, or none to ignore "
    "tables. Default: the one beside the pictures."),
  "class_names": Flag(None, v.class_names, _ALL,
    'The classes in the order of the model\'s outputs, such as cat,"dog, small"; or a '
    "file with a name on each line."),
  "layout": Flag("nhwc", v.choice("nhwc", "nchw"), _ALL,
    "The axes of stored arrays: nhwc, or nchw where channels come first."),

  "model": Flag("lenet5", str, _ALL,
    "An architecture to train (lenet5, resnet20, vgg16, ...), or a trained model: a "
    "folder under models/, a Keras or PyTorch file, hf:NAME or module:function.",
    everyday=True),
  "vulnerable": Flag(None, str, _ALL,
    "The trained weaker twin; --model is then the resistant one."),
  "fine_tune": Flag(False, None, _TRAINING,
    "Give the trained --model a new head for the data's classes, and train both twins "
    "from it."),
  "mean": Flag(None, v.numbers, _ALL,
    "An imported model gets (pixels - mean) / std; one number, or one per channel."),
  "std": Flag(None, v.numbers, _ALL,
    "See --mean. For a model that takes 0 to 255: 1/255."),
  "channel_order": Flag(None, v.choice("rgb", "bgr"), _ALL,
    "bgr for a model that takes blue first, as Keras's ResNet50 and VGG do. Default: "
    "the model's, else rgb."),
  "image_size": Flag(None, v.size, _ALL,
    "224, 96x128 or 28x28x1. Default: the model's, else the images' own."),
  "resize": Flag(None, v.choice(*_resize.MODES), _ALL,
    "How pictures reach that size: crop or stretch. Default: the model's, else crop."),
  "definition": Flag(None, str, _ALL,
    "The module:function that a saved JAX model was made from."),

  "eps": Flag(None, v.number(0), _ALL,
    "The budget in [0, 1] pixels, such as 8/255. Default: 0.1 for grey images, 8/255 "
    "for colour up to 64 pixels, else 4/255.", everyday=True),
  "norm": Flag("linf", v.choice("linf", "l2"), _ALL,
    "linf, or l2, which needs --eps."),

  "fuzzer": Flag("twinfuzz", str, _FUZZING,
    "twinfuzz, robot, cagfuzz, deepxplore, dlfuzz, adapt, deephunter, the controls "
    "none and noise, or module:factory.", everyday=True),
  "fuzzer_args": Flag({}, v.keywords, _FUZZING,
    "JSON keywords for the fuzzer's factory."),
  "num_cases": Flag(None, v.whole(1), _FUZZING,
    "Stop at so many cases. Default, with no other limit: a tenth of the images.",
    everyday=True),
  "max_seconds": Flag(None, v.number(0), _FUZZING,
    "Stop after so long in the loop, not counting compilation and seed making.",
    everyday=True),
  "max_mutations": Flag(None, v.whole(1, 2**53), _FUZZING,
    "Stop after so many mutations. Default: 200 for each case wanted."),
  "seed_attack": Flag(None, v.names_or_none, _FUZZING,
    "What makes the candidates: attacks (fgsm,pgd), or none for clean images. "
    "Default: the fuzzer's; bim for TwinFuzz and its controls, else none."),
  "seed_cases": Flag(None, v.path, _FUZZING,
    "Start from the images and origins of this cases.npz instead."),
  "seed_split": Flag("train", v.choice("train", "test"), _FUZZING,
    "The split to start from: train or test. Cases from test cannot be trained on."),
  "num_seeds": Flag(None, v.whole(1), _FUZZING,
    "Start from the first so many images only."),
  "correct_only": Flag(False, None, _FUZZING,
    "Start only from images that the subject gets right."),
  "cases_per_seed": Flag(None, v.whole(1), _FUZZING,
    "Retire a seed after so many cases."),
  "batch_size": Flag(None, v.whole(1, 2**16), _FUZZING,
    "Seeds per fuzzing step. Default: 2048; fewer for a costly model or method, or few "
    "cases."),
  "bfloat16": Flag(False, None, _FUZZING,
    "On an accelerator, take the objective's gradient with 16-bit products. Mutants "
    "are still judged in full precision."),
  "coverage": Flag([], v.criteria, _FUZZING,
    "Report the cases' coverage by any of nc, kmnc, nbc, snac and tknc; nc:0.75 or "
    "kmnc:100 sets a criterion's parameter."),
  "export_faults": Flag(0, v.whole(0), _FUZZING,
    "Round up to so many faults to 8 bits, and save those still wrong as PNG files."),

  "epochs": Flag(10, v.whole(1), _TRAINING,
    "Epochs for each twin.", everyday=True),
  "retrain_epochs": Flag(5, v.whole(1), _RETRAINING,
    "Epochs of retraining.", everyday=True),
  "learning_rate": Flag(None, v.number(0), _TRAINING,
    "Adam's peak rate. Default: 2e-3 for built-in architectures, 2e-4 for imports."),
  "train_batch_size": Flag(None, v.whole(1), _TRAINING,
    "Images per training step. Default: 64, and 128 in hardening."),
  "adversarial_fraction": Flag(0.2, v.number(0, 1), _TRAINING,
    "The resistant twin's FGSM and PGD examples, as a share of the training set. "
    "With 0 it is a copy of the vulnerable twin."),
  "augment": Flag([], v.names_or_none, _TRAINING,
    "crop, flip, crop,flip or none."),

  "harden": Flag(True, None, ("run",),
    "Skip hardening.", everyday=True),
  "harden_epochs": Flag(35, v.whole(1), _HARDENING,
    "Epochs of hardening.", everyday=True),
  "harden_learning_rate": Flag(None, v.number(0), _HARDENING,
    "Default: --learning_rate if given; else the hardener's own, lower for long "
    "training and for imports."),
  "hardener": Flag("corpus", str, _HARDENING,
    "corpus, the baselines pgd, fast_fgsm and trades, or module:factory."),
  "hardener_args": Flag({}, v.keywords, _HARDENING,
    "JSON keywords for the hardener's factory."),

  "cases": Flag(None, v.name_or_path("none"), ("retrain", "evaluate", "prioritize"),
    "A cases.npz to retrain on (none for the control), to score on as well, or to "
    "rank. Default: the directory's own; else prioritize ranks the test images.",
    everyday=True),
  "select_size": Flag(None, v.count_or_share, _RETRAINING,
    "Retrain on only so many of the cases: a count, or a fraction such as 0.5."),
  "select": Flag("random", v.name_or_csv, _RETRAINING,
    "Which ones: the first by be_st, km_st, fol, loss, any --method of prioritize, "
    "module:function, or a ranking.csv."),
  "rounds": Flag(1, v.whole(1, 100), ("run",),
    "Fuzz the latest model and retrain up to so many times. It stops once every "
    "--min_ floor holds on the validation share."),

  "method": Flag("lbt", str, ("prioritize",),
    "lbt, deepgini, dsa, lsa, coverage, random or module:function.", everyday=True),
  "method_args": Flag({}, v.keywords, (*_RETRAINING, "prioritize"),
    "JSON keywords for --method, or for --select."),
  "black_box": Flag(None, v.reference, ("prioritize",),
    "In place of --model: a module:function from NumPy images to class indices.",
    everyday=True),
  "max_queries": Flag(None, v.whole(1), ("prioritize",),
    "The most images that the black box is asked about.", everyday=True),

  "suite": Flag(None, v.choice("quick", "standard"), _SCORING,
    "quick is the worst of two PGD-20 attacks; standard of APGD-CE, targeted APGD and "
    "Square. Default: quick for run, standard for evaluate.", everyday=True),
  "attacks": Flag(None, v.names, _SCORING,
    "In place of a suite, for both scores: fgsm, bim, mim, pgd, pgd_margin, deepfool, "
    "apgd_ce, apgd_t, square, cw, jsma or module:factory."),
  "attack_args": Flag({}, v.keywords, ("run", "fuzz", "evaluate"),
    "JSON keywords for --attacks if that is given, else for --seed_attack."),
  "attack_size": Flag(None, v.whole(1), _SCORING,
    "Test images to attack. Default: 1000, or fewer for a costly model.",
    everyday=True),
  **{
    f"min_{name}": Flag(None, v.number(0, 1), _SCORING,
      f"The floor of {what}, as a fraction. Below it, evaluate exits with 1 and run "
      "takes another of its --rounds.")
    for name, what in (
      ("clean", "clean accuracy"),
      ("transfer", "transfer accuracy under any attack"),
      ("white_box", "white-box accuracy"),
    )
  },

  "dry_run": Flag(False, None, ("sweep",),
    "Print the plan and any missing inputs, and write nothing.", everyday=True),
  "share": Flag(None, v.share, ("sweep",),
    "Run one part of the grid, for a job array: 0/4 is the first quarter.",
    everyday=True),
  "by": Flag([], v.names, ("compare",),
    "Flags whose values each get tables of their own, such as dataset,eps.",
    everyday=True),
  "control": Flag(None, str, ("compare",),
    "The column that differences are taken from. Default: the model `control`.",
    everyday=True),
  "label": Flag(None, str, _ALL,
    "This run's name in `compare`. Default: the flags in which it differs."),
  "tensorboard": Flag(False, None, _ALL,
    "Write training and fuzzing curves to tensorboard/ in the work directory."),

  "seed": Flag(0, v.whole(0), _ALL,
    "All randomness.", everyday=True),
  "chunk_size": Flag(None, v.whole(1, 2**16), _ALL,
    "Images per device at once. It bounds memory, and changes results by rounding "
    "only. Default: from the model."),
  "coordinator": Flag(None, str, _SHARED,
    "For several processes: HOST:PORT of the first, which alone writes results."),
  "num_processes": Flag(None, v.whole(1), _SHARED,
    "How many run this same command."),
  "process_id": Flag(None, v.whole(0), _SHARED,
    "Which of them this is, from 0."),
  "detect_cluster": Flag(False, None, _SHARED,
    "Let JAX ask Slurm, MPI or the cloud for those three."),
  "quiet": Flag(False, None, tuple(COMMANDS),
    "Show no progress; only warnings and the result."),
}
# fmt: on


class Settings:
  """Flag values as attributes: those given, else the defaults."""

  def __init__(self, given: Mapping[str, Any]) -> None:
    self.given = dict(given)

  def __getattr__(self, name: str) -> Any:
    if name not in FLAGS:
      raise AttributeError(name)
    return self.given.get(name, FLAGS[name].default)


def as_arguments(values: Mapping[str, Any]) -> list[str]:
  return [f"--{k}={v.show(values[k])}" for k in FLAGS if values.get(k) is not None]
