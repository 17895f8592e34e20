"""Learning-based testing: the black box, mutants, the SPRT and the surrogate."""

import jax
import numpy as np
import pytest

from twinfuzz_jax import InputError, data, evaluation, models, selection
from twinfuzz_jax.selection import _mutants, _sprt, _surrogate

IMAGES = data.from_arrays(np.linspace(0, 1, 40, dtype="f").reshape(10, 2, 2))


def brightness(images):
  assert type(images) is np.ndarray
  return (images.mean((1, 2, 3)) * 3).astype(int)


def test_no_image_is_paid_for_twice_even_after_a_torn_write(tmp_path):
  first = selection.BlackBox(brightness, 3, file=tmp_path / "a", batch_size=4)
  first.predict(IMAGES[[0, 1, 1, 2, 3, 4, 0]])
  assert first.paid == first.queries == 5
  (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-3])
  for paid in (6, 0):
    again = selection.BlackBox(brightness, 3, file=tmp_path / "a")
    np.testing.assert_array_equal(again.predict(IMAGES), brightness(IMAGES.images))
    assert (again.paid, again.queries) == (paid, 10)


def test_a_request_past_the_cap_sends_nothing():
  box = selection.BlackBox(brightness, 3, max_queries=9)
  with pytest.raises(InputError, match="takes 10 queries"):
    box.predict(IMAGES)
  with pytest.raises(InputError, match="makes 60"):
    selection.lbt(selection.Pool(IMAGES, box, train=IMAGES))
  assert box.paid == 0


@pytest.mark.parametrize(
  ("wrong", "message"),
  [
    (lambda x: 1 / 0, r"ZeroDivisionError at .*test_lbt.py, line \d+"),
    (lambda x: [0], r"shape \(1,\) for 4 images"),
    (lambda x: np.zeros((4, 3), int), "argmax"),
    (lambda x: np.zeros(4), "float64"),
    (lambda x: ["cat"] * 4, "must be integers"),
    (lambda x: [0, 1, 2, 3], "class 3, outside 0 to 2"),
  ],
)
def test_a_bad_answer_names_its_cause_and_earlier_ones_are_kept(
  tmp_path, wrong, message
):
  answers = iter([brightness, wrong])
  box = selection.BlackBox(
    lambda x: next(answers)(x), 3, file=tmp_path / "a", batch_size=4
  )
  with pytest.raises(InputError, match=f"{message}.*4 earlier answers are kept"):
    box.predict(IMAGES)


def test_the_sprt_stops_where_the_closed_form_says():
  changed = np.zeros((400, 4), bool)
  changed[:, 0] = changed[::23, 2] = changed[::2, 3] = True
  verdicts, taken = _sprt.decide(changed, 0.0441)
  assert verdicts.tolist() == [1, -1, 0, 1]
  assert taken[:3].tolist() == [15, 320, 400]
  order = selection.Ranking(_sprt.priorities(changed, verdicts, taken)).order
  assert order.tolist() == [0, 3, 2, 1]


def test_the_threshold_is_the_upper_end_of_the_clean_mean():
  scores = np.array([0.02, 0.06] * 50)
  assert _sprt.calibrate(scores) == pytest.approx(0.04 + 2.576 * 0.02 / 10, 1e-4)
  assert 0 < _sprt.calibrate(0 * scores) < _sprt.calibrate(1 + 0 * scores) < 1 / 1.1


@pytest.fixture(scope="module")
def lenet5():
  model, rng = models.create("lenet5", (28, 28, 1), 10), np.random.default_rng(0)
  return model.replace(
    params={k: rng.normal(3, 1, w.shape) for k, w in model.params.items()}
  )


def changes(model, operator, rate):
  mutant = _mutants.mutate(model, operator, rate, np.random.default_rng(0))
  return mutant, {k: mutant[k] != w for k, w in model.params.items()}


def test_gf_redraws_its_share_of_the_weights(lenet5):
  mutant, changed = changes(lenet5, "gf", 0.05)
  assert sum(c.sum() for c in changed.values()) == int(0.05 * 107_786)
  drawn = mutant["hidden/0/kernel"][changed["hidden/0/kernel"]]
  assert (drawn.mean(), drawn.std()) == pytest.approx((3, 1), abs=0.05)


def test_nai_negates_whole_units_and_undoes_itself(lenet5):
  mutant, changed = changes(lenet5, "nai", 0.05)
  assert sum(c.sum() for k, c in changed.items() if "bias" in k) == int(0.05 * 236)
  for name in ("conv2", "hidden/0"):
    assert (changed[f"{name}/kernel"] == changed[f"{name}/bias"]).all()
  twice = changes(lenet5.replace(params=mutant), "nai", 0.05)[0]
  jax.tree.map(np.testing.assert_array_equal, twice, lenet5.params)
  assert not any(c.any() for c in changes(lenet5, "nai", 0.99 / 236)[1].values())


def test_ns_permutes_incoming_weights_in_wide_layers(lenet5):
  mutant, changed = changes(lenet5, "ns", 0.1)
  assert not any(c.any() for k, c in changed.items() if "bias" in k or "conv1" in k)
  assert not changed["head/kernel"].any()  # One unit has none to switch with.
  assert 6 < changed["hidden/0/kernel"].all(0).sum() <= 12
  old, new = (sorted(w["hidden/0/kernel"].T.tolist()) for w in (lenet5.params, mutant))
  assert old == new


def test_mutants_run_together_as_each_would_alone(twins, sample):
  rng, part = np.random.default_rng(0), sample.test[:40]
  group = [_mutants.mutate(twins[0], name, 0.2, rng) for name in _mutants.OPERATORS]
  alone = [evaluation.predict(twins[0].replace(params=w), part) for w in group]
  np.testing.assert_array_equal(_mutants.classes(twins[0], group, part, 16), alone)
  assert len(np.unique(alone, axis=0)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
  ("rate", "message"), [(0, "10 mutants were copies"), (1, "10 lost too much")]
)
def test_copies_and_inaccurate_mutants_are_rejected(twins, sample, rate, message):
  drawn = _mutants.Mutants(twins[0], sample.test, ["gf"], rate, 0, None)
  with pytest.raises(InputError, match=message):
    list(drawn.classify(2, sample.test))


def test_augmentation_follows_the_sign_of_the_labels_gradient():
  weights = np.array([[1, -1], [-2, 0], [3, 1], [-1, 2]], "f")
  model = models.wrap(lambda x: x.reshape(-1, 4) @ weights, (2, 2, 1))
  split = IMAGES.with_labels(np.arange(10) % 2)
  moved = split.images + 0.1 * np.sign(weights.T[split.labels]).reshape(10, 2, 2, 1)
  ours = _surrogate.augment(model, split, 0.1).images
  np.testing.assert_allclose(ours, moved.clip(0, 1), atol=1e-6)


def test_a_pool_asks_a_black_box_about_whole_images_of_an_array(sample):
  box = selection.BlackBox(lambda x: (x.mean((1, 2, 3)) > 0.3).astype(int), 2)
  images = sample.test.images[:20]
  found = selection.Pool(sample.test, box).predict(images)
  np.testing.assert_array_equal(found, images.mean((1, 2, 3)) > 0.3)
