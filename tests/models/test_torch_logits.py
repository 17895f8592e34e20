"""PyTorch programs that return something other than their logits."""

from unittest import mock

import numpy as np
import pytest
from test_torch import Wrap, assert_close, export, head, images, nchw, seeded, torch

from twinfuzz_jax import _errors, models
from twinfuzz_jax.models._formats._program import _logits

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def per_cent(z, x):
  return z.softmax(1) * 100


def confidence(z, x):
  return z.softmax(1).max(1).values


def mixed(z, x):
  return z.softmax(1) + z.softmax(1).flip(1)


def exported(ending, folder, classes=4, **settings):
  """The file, and the logits that lie behind its ending."""
  layers = seeded(lambda: head(3, classes))
  model = Wrap(lambda x, f: ending(f(x), x), layers).eval()
  return export(model, folder, **settings), layers(nchw(images()))


def unsearched(path):
  """The model with its output taken for logits, as a stored folder may have it."""
  with mock.patch.object(_logits, "find", lambda g, *_: _logits.without_activation(g)):
    return models.load(path)


@pytest.mark.parametrize(
  ("ending", "settings"),
  [
    (per_cent, {}),
    (per_cent, {"decompose": True}),
    (confidence, {}),
    (lambda z, x: z.softmax(1).mul_(100).round(), {"batch": 1}),
    (lambda z, x: per_cent(z, x).view(x.size(0), -1), {"dynamic": (0,)}),
  ],
)
def test_the_logits_are_found_behind_the_last_steps(ending, settings, tmp_path):
  path, logits = exported(ending, tmp_path, **settings)
  assert_close(models.load(path)(images()), logits)


def test_two_probabilities_of_one_logit(tmp_path):
  def both(z, x):
    return torch.cat([1 - z.sigmoid(), z.sigmoid()], 1)

  path, logit = exported(both, tmp_path, classes=1)
  assert_close(np.diff(models.load(path)(images())), logit)


def test_the_last_steps_are_written_back(tmp_path):
  path, logits = exported(per_cent, tmp_path)
  models.save(models.load(path), tmp_path / "out")
  assert_close(models.load(tmp_path / "out")(images()), logits)
  back = torch.export.load(tmp_path / "out/model.pt2").module()
  assert_close(back(nchw(images()[:2])).detach(), 100 * logits[:2].softmax(1))


@pytest.mark.parametrize(
  ("ending", "same"),
  [(lambda z, x: z, True), (lambda z, x: z.softmax(1), True), (per_cent, False)],
)
def test_only_other_logits_change_the_fingerprint(ending, same, tmp_path):
  path, _ = exported(ending, tmp_path)
  prints = {models.fingerprint(load(path)) for load in (models.load, unsearched)}
  assert (len(prints) == 1) == same


def test_unclear_steps_are_refused_but_a_stored_model_opens(tmp_path):
  path, logits = exported(mixed, tmp_path)
  with pytest.raises(_errors.InputError, match="is not logits"):
    models.load(path)
  models.save(unsearched(path), tmp_path / "out")
  assert_close(models.load(tmp_path / "out")(images()), mixed(logits, None))


def test_a_folder_that_took_a_confidence_for_a_logit_is_refused(tmp_path):
  models.save(unsearched(exported(confidence, tmp_path)[0]), tmp_path / "out")
  with pytest.raises(_errors.InputError, match=r"scores 4 classes, but .* names 2"):
    models.load(tmp_path / "out")
