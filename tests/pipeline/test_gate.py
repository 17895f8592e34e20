"""`evaluate` as a gate, on models whose every score has a closed form."""

import pathlib
import re
import shlex

import numpy as np
import pytest
import threshold
from commands import results, twinfuzz
from threshold import PLAIN, model, pictures, right

from twinfuzz_jax import models

FGSM = ("--attacks=fgsm", "--eps=0.04")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def baseline(photos, *flags, command="evaluate"):
  twinfuzz(command, model(0.5), *photos, *flags, "--workdir=base")


def gate(photos, at, *flags, code=0, workdir="new"):
  flags = ("--baseline=base", f"--workdir={workdir}", *flags)
  return twinfuzz("evaluate", model(at), *photos, *flags, code=code).out


def scores(workdir="new"):
  return {each["score"]: each for each in results(workdir)["baseline"]["scores"]}


def test_a_fall_fails_with_its_counts_and_the_files_that_are_newly_wrong():
  photos = pictures(120)
  baseline(photos, *FGSM)
  said = gate(photos, 0.66, "--max_drop=0.1", code=1)
  kept = right(120, 0.66)
  assert re.search(rf"clean +120 +120 \(100.0%\) +{kept.sum()} \(", said)
  lost = [f"light/{i:04}.png" for i in np.flatnonzero(~kept)]
  assert sorted(scores()["clean"]["newly_wrong"]) == lost
  assert lost[0] in said and lost[0] in pathlib.Path("new/report.html").read_text()
  assert results("new")["gate"]["verdict"] == "failed"
  assert "Passed" in gate(photos, 0.505, "--max_drop=0.1", workdir="same")


def test_the_baselines_attack_and_eps_are_used_untyped():
  photos = pictures(120)
  baseline(photos, *FGSM)
  gate(photos, 0.549, "--max_drop=0.02", code=1)
  assert scores()["clean"]["after"] == 1
  assert scores()["linf"]["after"] == right(120, 0.549, 0.04).mean() < 0.98


@pytest.mark.parametrize("flag", ["--eps=0.01", "--suite=quick"])
def test_other_terms_leave_it_undecided_and_attack_nothing(flag):
  photos = pictures(60)
  baseline(photos, *FGSM)
  assert "cannot compare" in gate(photos, 0.5, flag, code=2)
  assert results("new")["models"]["model"]["white_box"]["worst_case"] is None


def test_threats_that_the_baseline_lacks_do_not_make_a_pass():
  photos = pictures(60)
  baseline(photos, *FGSM)
  assert "cannot compare contrast" in gate(photos, 0.5, "--threats=contrast", code=2)


def test_the_user_may_leave_the_attack_out():
  photos = pictures(60)
  baseline(photos, *FGSM)
  assert "Not compared: linf" in gate(photos, 0.549, "--attacks=none")


def test_every_eps_of_the_baseline_is_compared():
  photos = pictures(120)
  baseline(photos, "--attacks=fgsm", "--eps=0.04,0.001")
  gate(photos, 0.545, code=1)
  assert {name: each["verdict"] for name, each in scores().items()} == {
    "clean": "passed",
    "linf=0.04": "failed",
    "linf=0.001": "passed",
  }


def test_too_few_images_are_undecided_and_it_says_how_many_more():
  photos = pictures(12)
  baseline(photos, *FGSM)
  assert "About 38 further images would settle it" in gate(photos, 0.5, code=2)


def test_the_command_that_it_gives_settles_it():
  photos = pictures(120)
  baseline(photos, *FGSM, "--attack_size=10")
  said = gate(photos, 0.5, code=2)
  twinfuzz(*shlex.split(re.search(r"after: twinfuzz (.*)", said)[1]))
  assert "Passed" in gate(photos, 0.5)
  assert scores()["linf"]["images"] == 100


def test_a_scan_is_compared_under_its_threats_but_not_its_attack():
  photos = pictures(60)
  baseline(photos, "--threats=contrast,low_light,linf", command="scan")
  gate(photos, 0.5)
  assert list(scores()) == ["clean", "contrast", "low_light"]
  assert all(each["interval"][0] == -each["interval"][1] for each in scores().values())
  assert not any(each["newly_wrong"] for each in scores().values())


def test_without_labels_the_baselines_predictions_stand_in():
  photos = pictures(120, labelled=False)
  baseline(photos, *FGSM)
  gate(photos, 2, code=1)  # It calls everything dark, and nothing shakes it.
  assert scores()["clean"]["after"] == scores()["linf"]["after"] == 0.5
  gate(photos, 0.505, workdir="same")


@pytest.mark.parametrize("workdir", ["base", "new"])
def test_a_failed_gate_fails_again(workdir):
  photos = pictures(120)
  baseline(photos, *FGSM)
  for _ in range(2):
    gate(photos, 0.7, code=1, workdir=workdir)


def test_a_baseline_on_other_images_is_refused():
  baseline(pictures(60), *FGSM)
  flags = (model(0.5), *pictures(62, "others"), "--baseline=base")
  assert "other images" in twinfuzz("evaluate", *flags, code=2).err


def test_a_floor_needs_evidence_and_its_remedy_works():
  flags = (
    "evaluate",
    model(0.5),
    *PLAIN,
    *pictures(120),
    *FGSM,
    "--min_white_box=0.95",
  )
  said = twinfuzz(*flags, "--attack_size=5", code=2).out
  assert "UNDECIDED --min_white_box=0.95" in said and "5 of 5 images" in said
  assert "Passed" in twinfuzz(*flags, re.search(r"--attack_size=\d+", said)[0]).out


def test_a_failure_goes_before_a_doubt():
  flags = ("evaluate", model(0.7), *PLAIN, *pictures(10), *FGSM)
  twinfuzz(*flags, "--min_white_box=0.6", code=2)
  twinfuzz(*flags, "--min_white_box=0.6", "--min_clean=0.99", code=1)


def test_stored_cases_are_a_suite_and_no_sample():
  pixels, labels = threshold.greys(2)
  np.savez("cases.npz", images=np.float32(pixels[..., None] / 255), labels=labels)
  flags = (
    *PLAIN,
    *pictures(10),
    "--attacks=none",
    "--cases=cases.npz",
    "--min_cases=1",
  )
  twinfuzz("evaluate", model(0.5), *flags)
  twinfuzz("evaluate", model(2), *flags, code=1)


def test_a_white_box_floor_keeps_its_attack_beside_a_scan():
  photos = pictures(120)
  baseline(photos, "--threats=contrast", "--eps=0.15", command="scan")
  said = gate(photos, 0.5, "--min_white_box=0.95", "--suite=quick", code=1)
  assert "Passed --baseline" in said
  assert f"{right(120, 0.5, 0.15).sum()} of 120 images" in said


def test_every_attack_of_the_baseline_is_compared():
  photos = pictures(60)
  baseline(photos, "--attacks=bim", "--eps=0.04")
  baseline(photos, *FGSM)
  gate(photos, 0.5)
  assert list(scores()) == ["clean", "linf, bim", "linf, fgsm"]
  assert "Not compared: linf, fgsm" in gate(photos, 0.5, "--attacks=bim", workdir="one")


def test_a_floor_does_not_clear_a_model_that_failed_its_baseline():
  photos = pictures(120)
  baseline(photos, *FGSM)
  gate(photos, 0.7, code=1, workdir="base")
  twinfuzz("evaluate", model(0.7), *PLAIN, *FGSM, "--min_clean=0.5", "--workdir=base")
  gate(photos, 0.7, code=1, workdir="base")


def test_no_remedy_makes_a_model_its_own_baseline():
  flags = ("evaluate", "--model=latest", *pictures(120)[:1])
  for seed in (0, 1):
    models.save(models.create("lenet1", (28, 28, 1), 2, seed=seed), "latest")
    if not seed:
      twinfuzz(*flags, *FGSM, "--attack_size=10", "--workdir=base")
  said = twinfuzz(*flags, "--baseline=base", "--max_drop=1", code=2).out
  assert "put the baseline's model back" in said
