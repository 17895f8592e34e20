"""Every flag, declared once. Imports no JAX, so that `--help` is quick."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from twinfuzz_jax import _resize
from twinfuzz_jax.pipeline.settings import _values as v
from twinfuzz_jax.pipeline.settings._flag import Flag, InKey, Values

COMMANDS = {
  "run": "Train the twins, fuzz, retrain, harden, score and write a report.",
  "scan": "Find how blur, noise, darkness and other changes hurt a trained model.",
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
_SHARED = tuple(name for name in _ALL if name not in ("scan", "prioritize"))
_SCORING = ("run", "evaluate")
_UNDER_THREATS = ("run", "scan", "fuzz", "harden", "evaluate")
SCORING = ("scan", "evaluate")  # They score a model as it is, and train nothing.
GATES = ("min_clean", "min_transfer", "min_white_box")
SCAN_SECONDS = 300.0
_FLOOR = (
  "The floor of {}, as a fraction. Below it, evaluate exits with 1 and run takes "
  "another of its --rounds."
)


# fmt: off
class Settings(Values):
  """A command's flags, each as an attribute of its declared type."""

  workdir = Flag[str | None](None, v.path, tuple(COMMANDS),
    "Where results go; the same command resumes it. Default: a new folder in runs/, "
    "which a sweep names after its file.", everyday=True, inherited=False)
  from_ = Flag[str | None](None, v.path, _ALL,
    "Start from this work directory's settings, reusing each stage that still "
    "matches.", inherited=False)
  reuse = Flag[str | None](None, v.path, (*_ALL, "sweep"),
    "A folder of work directories, or of sweeps. A stage that one has made from the "
    "same settings and inputs is copied. Default for a sweep: its own folder.",
    inherited=False)
  dataset = Flag[str]("sample", v.name_or_path("sample"), _ALL,
    "A folder, a file or a TFDS name; `sample` is the bundled part of Fashion-MNIST.",
    everyday=True, in_key=InKey.EVERY, names_contents=True)
  test_dataset = Flag[str | None](None, v.name_or_path("sample"), _ALL,
    "Score all of this set. Without it, about a fifth of a lone split is held out.",
    follows=("dataset",), names_contents=True)
  train_size = Flag[int | None](None, v.whole(1), _ALL,
    "Use the first so many training images.", in_key=InKey.SHAPING)
  test_size = Flag[int | None](None, v.whole(1), _ALL,
    "Use the first so many test images.", in_key=InKey.SHAPING)
  test_domain = Flag[str | None](None, str, _ALL,
    "In a domain/class tree, the domain to score on.", follows=("dataset",),
    in_key=InKey.SHAPING)
  labels = Flag[str | None](None, v.path_or_none, _ALL,
    "A table (CSV, TSV, JSON lines or Parquet) with each picture's file name and "
    "class, or none to ignore tables. Default: the one beside the pictures.",
    follows=("dataset",), in_key=InKey.SHAPING, omit_unset=True)
  class_names = Flag[list[str] | None](None, v.class_names, _ALL,
    'The classes in the order of the model\'s outputs, such as cat,"dog, small"; or a '
    "file with a name on each line.", follows=("dataset",), in_key=InKey.SHAPING)
  layout = Flag[str]("nhwc", v.choice("nhwc", "nchw"), _ALL,
    "The axes of stored arrays: nhwc, or nchw where channels come first.",
    follows=("dataset",), in_key=InKey.SHAPING)

  model = Flag[str]("lenet5", str, _ALL,
    "An architecture to train (lenet5, resnet20, vgg16, ...), or a trained model: a "
    "folder under models/, a Keras or PyTorch file, hf:NAME or module:function.",
    everyday=True, follows=("black_box",), in_key=InKey.EVERY, names_contents=True)
  vulnerable = Flag[str | None](None, str, _ALL,
    "The trained weaker twin; --model is then the resistant one.", follows=("model",),
    names_contents=True)
  fine_tune = Flag[bool](False, None, _TRAINING,
    "Give the trained --model a new head for the data's classes, and train both twins "
    "from it.", follows=("model",))
  mean = Flag[list[float] | None](None, v.numbers, _ALL,
    "An imported model gets (pixels - mean) / std; one number, or one per channel. "
    "Without this or --std, the usual ones are tried, and a better one stops the run.",
    follows=("model",), of_model=True, in_key=InKey.SHAPING)
  std = Flag[list[float] | None](None, v.numbers, _ALL,
    "See --mean. For a model that takes 0 to 255: 1/255.", follows=("model",),
    of_model=True, in_key=InKey.SHAPING)
  channel_order = Flag[str | None](None, v.choice("rgb", "bgr"), _ALL,
    "bgr for a model that takes blue first, as Keras's ResNet50 and VGG do. Default: "
    "the model's, else rgb.", follows=("model",), of_model=True, in_key=InKey.SHAPING,
    omit_unset=True)
  image_size = Flag[list[int] | None](None, v.size, _ALL,
    "224, 96x128 or 28x28x1. Default: the model's, else the images' own.",
    in_key=InKey.SHAPING)
  resize = Flag[str | None](None, v.choice(*_resize.MODES), _ALL,
    "How pictures reach that size: crop or stretch. Default: the model's, else crop.",
    follows=("model",), in_key=InKey.SHAPING)
  crop_fraction = Flag[float | None](None, v.number(0.01, 1), _ALL,
    "The central share that is kept after resizing, such as 0.875. Default: the "
    "model's, else 1.", follows=("model",), in_key=InKey.SHAPING, omit_unset=True)
  definition = Flag[str | None](None, str, _ALL,
    "The module:function that a saved JAX model was made from.", follows=("model",),
    of_model=True, part_of="model")

  # `commands.execute` takes a list apart, so that stages only ever see one number.
  eps = Flag[float | None](None, cast(Any, v.one_or_more), _ALL,
    "The budget in [0, 1] pixels, such as 8/255. Default: 0.1 for grey images, 8/255 "
    "for colour up to 64 pixels, else 4/255. evaluate takes several, and they may "
    "differ from training's.", everyday=True, follows=("norm",))
  norm = Flag[str]("linf", v.choice("linf", "l2"), _ALL,
    "linf, or l2, which needs --eps.")
  threats = Flag[list[str] | None](None, v.threats, _UNDER_THREATS,
    "In place of that ball, any of: noise, shot_noise, impulse_noise, blur, "
    "motion_blur, brightness, contrast, fog, low_light, colour, pixelate, jpeg, shift, "
    "zoom, occlusion and rotation; camera for all of those; spatial, linf, l2 or "
    "module:factory. rotation=15 sets a limit in the threat's own unit. Default for "
    "scan: camera and the ball.", everyday=True, local_to=SCORING, omit_unset=True,
    names_contents=True)
  level = Flag[int | None](None, v.whole(1, 5), _UNDER_THREATS,
    "The limit of built-in threats that were given none, from 1 to 5. Default: 3, and "
    "5 for spatial.", local_to=SCORING, part_of="threats")

  fuzzer = Flag[str]("twinfuzz", str, _FUZZING,
    "twinfuzz; hunt, which breaks most images and needs no twin; robot, cagfuzz, "
    "deepxplore, dlfuzz, adapt, deephunter, the controls none and noise, or "
    "module:factory. `fuzz` on a trained --model alone takes hunt, unless "
    "--fuzzer_args is given.", everyday=True, names_contents=True)
  fuzzer_args = Flag[dict[str, Any]]({}, v.keywords, _FUZZING,
    "JSON keywords for the fuzzer's factory.", follows=("fuzzer",),
    names_contents=True)
  num_cases = Flag[int | None](None, v.whole(1), _FUZZING,
    "Stop at so many cases. Default, with no other limit: a tenth of the images, or "
    "more of a small set; hunt runs until nothing is left.", everyday=True,
    computed=True)
  max_seconds = Flag[float | None](None, v.number(0), (*_FUZZING, "scan"),
    "Stop after so long. A scan counts all but loading, and takes 300 by default. "
    "Fuzzing counts its loop, with hunt's screening and fresh seeds.", everyday=True,
    local_to=("scan",))
  max_mutations = Flag[int | None](None, v.whole(1, 2**53), _FUZZING,
    "Stop after so many mutations. Default: 200 for each case wanted.", computed=True)
  seed_attack = Flag[list[str] | None](None, v.names_or_none, _FUZZING,
    "What makes the candidates: attacks (fgsm,pgd), or none for clean images. "
    "Default: the fuzzer's; bim for TwinFuzz and its controls, else none.",
    follows=("seed_cases",), names_contents=True)
  seed_cases = Flag[str | None](None, v.path, _FUZZING,
    "Start from the images and origins of this cases.npz instead.",
    follows=("seed_attack",), names_contents=True)
  seed_split = Flag[str]("train", v.choice("train", "test"), _FUZZING,
    "The split to start from: train or test. Cases from test cannot be trained on.")
  num_seeds = Flag[int | None](None, v.whole(1), _FUZZING,
    "Start from the first so many images only.")
  correct_only = Flag[bool](False, None, _FUZZING,
    "Start only from images that the subject gets right.")
  cases_per_seed = Flag[int | None](None, v.whole(1), _FUZZING,
    "Retire a seed after so many cases. hunt seeks so many wrong classes.")
  batch_size = Flag[int | None](None, v.whole(1, 2**16), _FUZZING,
    "Seeds per fuzzing step. Default: 2048; fewer for a costly model or method, or few "
    "cases.", computed=True)
  bfloat16 = Flag[bool](False, None, _FUZZING,
    "On an accelerator, take the objective's gradient with 16-bit products. Mutants "
    "are still judged in full precision.")
  coverage = Flag[list[str]]([], v.criteria, _FUZZING,
    "Report the cases' coverage by any of nc, kmnc, nbc, snac and tknc; nc:0.75 or "
    "kmnc:100 sets a criterion's parameter.")
  export_faults = Flag[int](0, v.whole(0), (*_FUZZING, "scan"),
    "Round up to so many faults to 8 bits, and save those still wrong as PNG files. "
    "Default for scan: 100.", local_to=("scan",))

  epochs = Flag[int](10, v.whole(1), _TRAINING,
    "Epochs for each twin.", everyday=True)
  retrain_epochs = Flag[int](5, v.whole(1), _RETRAINING,
    "Epochs of retraining.", everyday=True)
  learning_rate = Flag[float | None](None, v.number(0), _TRAINING,
    "The peak rate. Default: 2e-3 for built-in architectures, 2e-4 for imports, and 25 "
    "times as much under sgd.", computed=True)
  optimizer = Flag[str]("adam", str, _TRAINING,
    "adam, adamw, sgd, muon, or a module:factory from the rate to any optax "
    "transformation.", omit_unset=True, names_contents=True)
  optimizer_args = Flag[dict[str, Any]]({}, v.keywords, _TRAINING,
    "JSON keywords for the optimiser, such as momentum and weight_decay.",
    follows=("optimizer",), part_of="optimizer")
  train_batch_size = Flag[int | None](None, v.whole(1), _TRAINING,
    "Images per training step. Default: 64, and 128 in hardening.")
  adversarial_fraction = Flag[float](0.2, v.number(0, 1), _TRAINING,
    "The resistant twin's FGSM and PGD examples, as a share of the training set. "
    "With 0 it is a copy of the vulnerable twin.")
  augment = Flag[list[str]]([], v.names_or_none, _TRAINING,
    "Any of crop, small_crop (half as far) and flip, such as crop,flip; or none.")

  harden = Flag[bool](True, None, ("run",),
    "Skip hardening.", everyday=True)
  harden_epochs = Flag[int](35, v.whole(1), _HARDENING,
    "Epochs of hardening. Unless it is given, a costly model gets fewer under built-in "
    "threats.", everyday=True, follows=("harden_minutes",), computed=True)
  harden_minutes = Flag[float | None](None, v.number(0), _HARDENING,
    "Choose the --harden_epochs that fit in so long on this machine, and record them.",
    everyday=True, follows=("harden_epochs",))
  harden_learning_rate = Flag[float | None](None, v.number(0), _HARDENING,
    "Default: --learning_rate if given; else the hardener's own, lower for long "
    "training and for imports, most of all on a short schedule.", computed=True)
  hardener = Flag[str]("corpus", str, _HARDENING,
    "corpus, augment, the baselines pgd, fast_fgsm and trades, or module:factory. "
    "Unless it is given, several built-in threats take augment.",
    names_contents=True)
  hardener_args = Flag[dict[str, Any]]({}, v.keywords, _HARDENING,
    "JSON keywords for the hardener's factory.", follows=("hardener",))

  cases = Flag[str | None](
    None, v.name_or_path("none"), ("retrain", "evaluate", "prioritize"),
    "A cases.npz to retrain on (none for the control), to score on as well, or to "
    "rank. Default: the directory's own; else prioritize ranks the test images.",
    everyday=True, local_to=("evaluate", "prioritize"), names_contents=True)
  select_size = Flag[int | float | None](None, v.count_or_share, _RETRAINING,
    "Retrain on only so many of the cases: a count, or a fraction such as 0.5.")
  select = Flag[str]("random", v.name_or_csv, _RETRAINING,
    "Which ones: the first by be_st, km_st, fol, loss, any --method of prioritize, "
    "module:function, or a ranking.csv.", names_contents=True)
  rounds = Flag[int](1, v.whole(1, 100), ("run",),
    "Fuzz the latest model and retrain up to so many times. It stops once every "
    "--min_ floor holds on the validation share.")

  method = Flag[str]("lbt", str, ("prioritize",),
    "lbt, deepgini, dsa, lsa, coverage, random or module:function.", everyday=True,
    names_contents=True)
  method_args = Flag[dict[str, Any]]({}, v.keywords, (*_RETRAINING, "prioritize"),
    "JSON keywords for --method, or for --select.", local_to=("prioritize",),
    follows=("method", "select"))
  black_box = Flag[str | None](None, v.reference, ("scan", "prioritize"),
    "In place of --model: a module:function from NumPy images to class indices.",
    everyday=True, follows=("model",), names_contents=True)
  max_queries = Flag[int | None](None, v.whole(1), ("prioritize",),
    "The most images that the black box is asked about.", everyday=True,
    follows=("model", "black_box"))

  suite = Flag[str | None](None, v.choice("quick", "standard", "adaptive"), _SCORING,
    "quick is the worst of two PGD-20 attacks; standard of APGD-CE, targeted APGD and "
    "Square; adaptive, the default, scores as standard does in a fraction of the time.",
    everyday=True, local_to=("evaluate",))
  attacks = Flag[list[str] | None](None, v.names, _SCORING,
    "In place of a suite, for both scores: fgsm, bim, mim, pgd, pgd_margin, deepfool, "
    "apgd_ce, apgd_t, square, cw, jsma, nearest, search or module:factory. none scores "
    "clean accuracy alone.", local_to=("evaluate",))
  attack_args = Flag[dict[str, Any]]({}, v.keywords, ("run", "fuzz", "evaluate"),
    "JSON keywords for --attacks if that is given, else for --seed_attack.",
    local_to=("evaluate",), follows=("attacks",))
  attack_size = Flag[int | None](None, v.whole(1), ("run", "harden", "evaluate"),
    "Images to attack, in a score and in each of hardening's checks. Default: 1000, or "
    "fewer for a costly model or suite.", everyday=True, local_to=("evaluate",),
    computed=True)
  min_clean = Flag[float | None](None, v.number(0, 1), (*_SCORING, "harden"),
    _FLOOR.format("clean accuracy") + " Hardening keeps a checkpoint that meets it.",
    local_to=("evaluate",))
  min_transfer = Flag[float | None](None, v.number(0, 1), _SCORING,
    _FLOOR.format("transfer accuracy under any attack"), local_to=("evaluate",))
  min_white_box = Flag[float | None](None, v.number(0, 1), _SCORING,
    _FLOOR.format("white-box accuracy"), local_to=("evaluate",))
  min_threats = Flag[float | dict[str, float] | None](None, v.floors, ("evaluate",),
    "The floor of the worst case under each threat: one fraction for all, or "
    "blur=0.8,jpeg=0.85.", inherited=False)
  min_cases = Flag[float | None](None, v.number(0, 1), ("evaluate",),
    "The floor of accuracy on --cases, such as the faults of a scan.", inherited=False)
  baseline = Flag[str | None](None, v.path, ("evaluate",),
    "An earlier work directory to compare with, image by image, on its own threats, "
    "attacks and eps.", inherited=False)
  max_drop = Flag[float](0.0, v.number(0, 1), ("evaluate",),
    "Exit with 1 if a score falls by more than this fraction from --baseline's, and "
    "with 2 if there are too few images to tell.", inherited=False)

  dry_run = Flag[bool](False, None, ("sweep",),
    "Print the plan and any missing inputs, and write nothing.", everyday=True,
    inherited=False)
  share = Flag[tuple[int, int] | None](None, v.share, ("sweep",),
    "Run one part of the grid, for a job array: 0/4 is the first quarter.",
    everyday=True, inherited=False)
  by = Flag[list[str]]([], v.names, ("compare",),
    "Flags whose values each get tables of their own, such as dataset,eps.",
    everyday=True, inherited=False)
  control = Flag[str | None](None, str, ("compare",),
    "The column that differences are taken from. Default: the model `control`.",
    everyday=True, inherited=False)
  label = Flag[str | None](None, str, _ALL,
    "This run's name in `compare`. Default: the flags in which it differs.")
  tensorboard = Flag[bool](False, None, _ALL,
    "Write training and fuzzing curves to tensorboard/ in the work directory.",
    inherited=False)

  seed = Flag[int](0, v.whole(0), _ALL,
    "All randomness.", everyday=True, in_key=InKey.EVERY)
  chunk_size = Flag[int | None](None, v.whole(1, 2**16), _ALL,
    "Images per device at once. It bounds memory, and changes results by rounding "
    "only. Default: from the model.", inherited=False)
  coordinator = Flag[str | None](None, str, _SHARED,
    "For several processes: HOST:PORT of the first, which alone writes results.",
    inherited=False)
  num_processes = Flag[int | None](None, v.whole(1), _SHARED,
    "How many run this same command.", inherited=False)
  process_id = Flag[int | None](None, v.whole(0), _SHARED,
    "Which of them this is, from 0.", inherited=False)
  detect_cluster = Flag[bool](False, None, _SHARED,
    "Let JAX ask Slurm, MPI or the cloud for those three.", inherited=False)
  quiet = Flag[bool](False, None, tuple(COMMANDS),
    "Show no progress; only warnings and the result.", inherited=False)
# fmt: on


FLAGS: dict[str, Flag[Any]] = {
  flag.name: flag for flag in vars(Settings).values() if isinstance(flag, Flag)
}


def where(holds: Callable[[Flag[Any]], object]) -> tuple[str, ...]:
  """The names of the flags whose declarations meet a condition."""
  return tuple(name for name, flag in FLAGS.items() if holds(flag))


def as_arguments(values: Mapping[str, Any]) -> list[str]:
  return [f"--{k}={v.show(values[k])}" for k in FLAGS if values.get(k) is not None]
