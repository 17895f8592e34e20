"""Ordinary inputs that could give a believable wrong score."""

import json
import pathlib
import re
import shlex

import brightness
import jax
import numpy as np
import pytest
from brightness import EVALUATE
from commands import results, twinfuzz

from twinfuzz_jax import InputError, attacks, kernels, models, repair, training
from twinfuzz_jax._runtime import _chunks, _devices, _resume
from twinfuzz_jax.attacks import _names
from twinfuzz_jax.selection import _mutants

LEAVES = ["Leaf_Blight", "Leaf_Curl", "Leaf_healthy", "Leaf_Spot"]
NUMBERS = [str(i) for i in range(12)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def clean(workdir="w"):
  return results(workdir)["models"]["model"]["clean"]


@pytest.mark.parametrize("names", [LEAVES, NUMBERS])
@pytest.mark.parametrize("order", [sorted, list])
def test_the_models_accuracy_decides_the_order_of_folders(names, order):
  flags = (brightness.folders(order(names)), brightness.model(range(len(names))))
  said = twinfuzz(*EVALUATE, *flags, "--workdir=w").err
  assert (clean(), results("w")["data"]["class_names"]) == (1, order(names))
  assert "two orders" in said and "--class_names" not in said


def test_an_order_that_accuracy_cannot_settle_is_warned_of_and_can_be_given():
  flags = (brightness.folders(sorted(LEAVES)), brightness.model([2, 3, 0, 1]))
  assert "give the true order" in twinfuzz(*EVALUATE, *flags, "--workdir=w").err
  assert "give the true order" in pathlib.Path("w/report.html").read_text()
  true = ",".join(sorted(LEAVES)[k] for k in (2, 3, 0, 1))
  twinfuzz(*EVALUATE, *flags, f"--class_names={true}", "--workdir=x")
  assert clean("x") == 1


def test_a_second_model_in_the_other_order_is_sent_to_a_directory_of_its_own():
  photos = brightness.folders(LEAVES)
  twinfuzz(*EVALUATE, photos, brightness.model(range(4)), "--workdir=w")
  other = brightness.model([0, 1, 3, 2], "other")
  assert "new --workdir" in twinfuzz(*EVALUATE, other, "--workdir=w", code=2).err
  twinfuzz(*EVALUATE, photos, other, "--workdir=x")
  assert clean("x") == 1


def test_a_stored_model_keeps_its_order():
  fresh = models.create("lenet1", (28, 28, 1), 12)
  models.save(fresh, "ours", trained_on=["some data"])
  flags = (brightness.folders(NUMBERS), "--model=ours", "--attacks=fgsm")
  assert "two orders" not in twinfuzz("evaluate", *flags, "--workdir=w").err
  assert results("w")["data"]["class_names"] == NUMBERS


def test_a_lone_folder_is_counted_as_it_is_scored():
  flags = (brightness.folders("abcd", 10), brightness.model(range(4)), "--workdir=w")
  for limit, count in (((), 40), (("--test_size=20",), 20), (("--test_size=30",), 30)):
    assert f"Data: {count} images to test on" in twinfuzz(*EVALUATE, *flags, *limit).err
    found = results("w")
    assert found["data"]["test"] == found["models"]["model"]["sizes"]["clean"] == count


def test_without_labels_there_is_no_clean_floor_and_a_constant_model_is_doubted():
  np.savez("set.npz", x=brightness.images([0] * 20))
  flags = (*EVALUATE, "--dataset=set.npz", brightness.model(range(4)))
  assert "no labels" in twinfuzz(*flags, "--min_clean=0.9", code=2).err
  assert "the same class" in twinfuzz(*flags, "--min_white_box=0.9").err


@pytest.mark.parametrize("command", ["run", "harden"])
@pytest.mark.parametrize("label", [0, 3])
def test_training_on_one_class_is_refused(command, label):
  np.savez("set.npz", x=np.zeros((20, 28, 28), np.float32), y=np.full(20, label))
  assert "two classes or more" in twinfuzz(command, "--dataset=set.npz", code=2).err


def test_an_attack_that_leaves_the_ball_is_reported_with_the_share_clipped():
  brightness.module(
    "dark",
    "from twinfuzz_jax import attacks\ndef attack():\n"
    "  return attacks.Attack('d', lambda m, x, y, b, k: x - 0.1 * (y == 3))",
  )
  flags = (brightness.folders("abcd"), brightness.model(range(4)), "--workdir=w")
  said = twinfuzz(*EVALUATE, *flags, "--attacks=dark:attack").err
  for text in (said, pathlib.Path("w/report.html").read_text()):
    assert "left the budget on 6 of 24 images (25.0%)" in text
  said = twinfuzz(
    *EVALUATE, *flags, "--attacks=dark:attack", "--eps=0.1", "--workdir=x"
  )
  assert "left the budget" not in said.err
  assert results("x")["models"]["model"]["white_box"]["worst_case"] == 0.75

  seeding = ("--fuzzer=none", "--seed_attack=dark:attack", "--workdir=f")
  twinfuzz("fuzz", *flags, "--image_size=8x8x1", "--eps=0.01", *seeding)
  assert "In fuzzing: The attack dark:attack left" in results("f")["warnings"][0]


def test_compare_tells_two_models_of_one_name_apart():
  photos = brightness.folders("abcd")
  for workdir, levels in (("a", range(4)), ("b", [0, 1, 3, 2]), ("c", [0, 1, 3, 2])):
    twinfuzz(*EVALUATE, photos, brightness.model(levels), f"--workdir={workdir}")
  for _ in range(2):
    table = twinfuzz("compare", "a", "b", "--workdir=table").out
    assert "| run=a | run=b |" in table and "| Clean | 100.0 | 50.0 |" in table
    for file in pathlib.Path().glob("[ab]/results.json"):  # As release 0.1 wrote it.
      stored = json.loads(file.read_text())
      file.write_text(json.dumps({k: stored[k] for k in stored.keys() - {"contents"}}))
  assert "count twice" in twinfuzz("compare", "b", "c", code=2).err


def test_an_edit_of_a_module_that_a_plug_in_imports_is_noticed():
  brightness.module("amounts", "STEP = 0")
  brightness.module("middle", "def step():\n  from amounts import STEP\n  return STEP")
  source = (
    "import middle\nfrom twinfuzz_jax import attacks\ndef attack():\n"
    "  return attacks.Attack('d', lambda m, x, y, b, k: x + middle.step())"
  )
  brightness.module("shift", source)
  flags = (*EVALUATE, brightness.folders("abcd"), brightness.model(range(4)))
  flags += ("--attacks=shift:attack", "--eps=0.1", "--workdir=w")
  for step, robust in ((0, 1), (0.1, 0.25)):
    brightness.module("amounts", f"STEP = {step}")
    twinfuzz(*flags)
    assert results("w")["models"]["model"]["white_box"]["worst_case"] == robust


def test_reuse_copies_only_what_this_release_made():
  flags = (*EVALUATE, brightness.folders("abcd"), brightness.model(range(4)))
  twinfuzz(*flags, "--workdir=all/a")
  assert "Attacking" not in twinfuzz(*flags, "--reuse=all", "--workdir=b").err
  manifest, source = (
    pathlib.Path("all/a/stages.json"),
    results("b")["versions"]["source"],
  )
  manifest.write_text(manifest.read_text().replace(source, "older"))
  assert "Attacking" in twinfuzz(*flags, "--reuse=all", "--workdir=c").err
  twinfuzz(*flags, "--workdir=all/a")
  (stage,) = results("all/a")["stages"].values()
  assert stage["versions"]["source"] == "older"


def test_a_file_in_the_current_folder_goes_before_an_installed_module():
  flags = (*EVALUATE, brightness.folders("abcd"))
  twinfuzz(*flags, brightness.model(range(4), "tabnanny"), "--workdir=w")
  assert clean() == 1
  pathlib.Path("json.py").write_text("def f(): pass")
  assert "Rename it" in twinfuzz(*flags, "--model=json:f", code=2).err


@pytest.mark.parametrize("flag", ["--seed=1", "--test_size=30"])
def test_the_advice_for_scoring_under_other_settings_works(flag, tmp_path):
  small = ("--model=lenet1", "--train_size=100", "--test_size=20", "--epochs=1")
  twinfuzz("train", *small, "--workdir=my runs")
  scoring = ("evaluate", "--attacks=fgsm", "--attack_size=8", flag)
  if flag.startswith("--test_size"):  # It contradicts only a finished score.
    twinfuzz(*scoring[:-1], "--workdir=my runs")
  error = twinfuzz(*scoring, "--workdir=my runs", code=2).err
  advice = re.search(r"(?:and:|replace --workdir with) (.*?)\.\s", error)[1]
  twinfuzz(*scoring, *shlex.split(advice), "--workdir=new")
  name, value = flag[2:].split("=")
  assert results("new")["config"][name] == float(value)
  assert results("new")["models"]


def test_the_advice_for_other_classes_fits_the_model_and_works():
  photos = brightness.folders("abc")
  error = twinfuzz(*EVALUATE, photos, brightness.model(range(4)), code=2).err
  assert "--class_names" in error and "--fine_tune" not in error
  twinfuzz(
    *EVALUATE, photos, "--model=levels:f", "--class_names=a,b,c,d", "--workdir=w"
  )
  assert clean() == 1
  error = twinfuzz(*EVALUATE, photos, brightness.model(range(2)), code=2).err
  assert "Remove the classes" in error and "--class_names" not in error


def test_the_advice_for_a_model_without_weights_works():
  flags = (brightness.folders("abcd"), brightness.model(range(4)), "--image_size=8x8x1")
  assert "such as none" in twinfuzz("fuzz", *flags, "--fuzzer=twinfuzz", code=2).err
  twinfuzz("fuzz", *flags, "--fuzzer=none", "--workdir=w")
  assert results("w")["fuzz"]["faults"]


def products(work, monkeypatch):
  """The products and convolutions of the first program of `work`, as a GPU gets it."""
  block = _chunks._BLOCK_PROGRAMS["gpu"]

  def export(*arguments):
    exported = jax.export.export(block, platforms=["cuda"])(*arguments)
    raise LookupError(exported.mlir_module())

  export.eval_shape = block.eval_shape
  monkeypatch.setitem(_chunks._BLOCK_PROGRAMS, _devices.policy().kind, export)
  with pytest.raises(LookupError) as caught:
    work()
  return re.findall(r"stablehlo\.(?:dot_general|convolution).*", caught.value.args[0])


@pytest.mark.parametrize("name", [*_names._FACTORIES, "mutants"])
def test_searches_run_at_the_precision_that_judges_them(name, sample, monkeypatch):
  model, part = models.create("lenet1", (28, 28, 1), 10), sample.test[:2]

  def work():
    if name == "mutants":
      return _mutants.classes(model, [jax.device_get(model.params)], part, 2)
    (attack,) = _names.named([name], {})
    return attacks.run(attack, model, part.images, part.labels, kernels.Budget(0.1))

  found = products(work, monkeypatch)
  assert found and all(line.count("HIGHEST") == 2 for line in found)


def test_trainings_from_one_start_keep_separate_checkpoints(sample):
  names = []

  def keeper(name, former):
    names.append(name)
    raise InterruptedError

  model, train = models.create("lenet1", (28, 28, 1), 10), sample.train
  for part, rate, chunk_size in (
    (train[:9], 0.1, None),
    (train[:9], 0.1, 4),
    (train[9:18], 0.1, None),
    (train[:9], 0.2, None),
  ):
    recipe = training.Recipe(learning_rate=rate, chunk_size=chunk_size)
    with _resume.kept_by(keeper), pytest.raises(InterruptedError):
      training.train(model, part, recipe)
  assert names[0] == names[1] and len(set(names)) == 3


def test_no_round_shares_its_random_numbers_with_another_seed():
  pairs = [(seed, number) for seed in range(20) for number in range(1, 20)]
  assert len({repair.seed_of_round(*pair) for pair in pairs}) == len(pairs)
  assert repair.seed_of_round(7, 1) == 7


@pytest.mark.parametrize("kernel", [kernels.ssim, kernels.distance])
def test_kernels_refuse_bytes_and_other_shapes(kernel):
  pixels = np.zeros((1, 16, 16, 1), np.uint8)
  with pytest.raises(InputError, match="Divide bytes by 255"):
    kernel(pixels, pixels)
  with pytest.raises(InputError, match="one shape"):
    kernel(pixels / 255, pixels[:, 1:] / 255)
