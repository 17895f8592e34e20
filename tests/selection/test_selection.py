"""Rankings and their metrics, against their definitions, SciPy and dnn-tip."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from twinfuzz_jax import InputError, data, kernels, models, selection
from twinfuzz_jax.selection import _greedy, _scores, _surprise
from twinfuzz_jax.store import _ranking

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(4, 3)).astype("f")


@pytest.fixture(scope="module")
def pool():
  model = models.wrap(lambda x: x.reshape(-1, 4) @ WEIGHTS, (2, 2, 1))
  origins, inputs = (
    data.from_arrays(images, np.arange(30) % 3)
    for images in RNG.random((2, 30, 2, 2), "f")
  )
  return selection.Pool(inputs, model, origins=origins, budget=kernels.Budget(0.6))


def test_scores_match_a_linear_models_closed_forms(pool):
  x, x0 = (split.images.reshape(30, 4) for split in (pool.inputs, pool.origins))
  p = special.softmax(x @ WEIGHTS, 1)
  x0 = np.where(abs(x - x0).max(1, keepdims=True) > 0.6, x, x0)
  g = (p - np.eye(3)[pool.labels]) @ WEIGHTS.T
  for ranking, expected in (
    (selection.deepgini(pool), 1 - (p**2).sum(1)),
    (selection.loss(pool), -np.log(p[np.arange(30), pool.labels])),
    (selection.fol(pool), (0.6 * abs(g) - (x - x0) * g).sum(1)),
    (selection.fol(pool, norm="l2"), 0.6 * np.linalg.norm(g, axis=1)),
  ):
    np.testing.assert_allclose(ranking.scores, expected, atol=1e-5)
    np.testing.assert_array_equal(ranking.order, np.argsort(-expected))


def test_deepgini_tells_confident_inputs_apart():
  model = models.wrap(lambda x: 100 * x[:, 0, :, 0] - 1, (1, 2, 1))
  images = np.array([[0, 0.6], [0, 0.5], [0.3, 0.3]], "f").reshape(3, 1, 2)
  scores = selection.deepgini(selection.Pool(data.from_arrays(images), model)).scores
  np.testing.assert_allclose(scores, [2 * np.exp(-60), 2 * np.exp(-50), 0.5], 1e-4)


def test_be_st_takes_both_ends(pool):
  order = selection.fol(pool).order
  assert set(selection.be_st(pool).order[:6]) == {*order[:3], *order[-3:]}
  assert _scores.both_ends(np.arange(5)).tolist() == [0, 4, 1, 3, 2]


def test_km_st_shares_out_the_quota_of_sparse_ranges():
  values = np.concatenate(
    [RNG.uniform(0, 0.9, 90), RNG.uniform(1.1, 1.9, 20), [0, 3, 3]]
  )
  order = _scores.in_turns(values, 3, seed=0)
  assert sorted(order) == list(range(113))
  for size, counts in ((6, [2, 2, 2]), (20, [9, 9, 2]), (60, [38, 20, 2])):
    assert np.histogram(values[order[:size]], 3, (0, 3))[0].tolist() == counts
  assert sorted(_scores.in_turns(np.ones(4), 10, seed=0)) == [0, 1, 2, 3]


@pytest.mark.parametrize("width", [1, 4])
def test_greedy_order_matches_a_plain_search(width):
  bits = np.where(RNG.random((40, 30)) < 0.15, RNG.integers(0, width, (40, 30)), -1)
  sets = [{(i, bit) for i, bit in enumerate(row) if bit >= 0} for row in bits]
  covered, expected = set(), []
  while max(gains := [len(each - covered) for each in sets]):
    expected.append(int(np.argmax(gains)))
    covered |= sets[expected[-1]]
  expected += sorted(set(range(40)) - set(expected), key=lambda i: (-len(sets[i]), i))
  assert _greedy.greedy(bits, np.zeros((30, width), bool)).tolist() == expected


def test_dsa_and_apfd_agree_with_dnn_tip(monkeypatch):
  tip = pytest.importorskip("dnn_tip.surprise")
  from dnn_tip import apfd

  monkeypatch.setattr(_surprise, "_BLOCK_PAIRS", 99)
  inputs, train = ((RNG.normal(size=(n, 6)), np.arange(n) % 3) for n in (50, 200))
  np.testing.assert_allclose(
    _surprise.distance_surprise(inputs, train), tip.DSA(*train)(*inputs), 1e-6
  )
  faults, order = RNG.random(50) < 0.3, RNG.permutation(50)
  ours = selection.assess(faults[order]).ranking.apfd
  assert ours == pytest.approx(apfd.apfd_from_order(faults, order))


def test_lsa_is_scipys_density_and_survives_dead_units(monkeypatch):
  monkeypatch.setattr(_surprise, "_BLOCK_PAIRS", 99)
  points, sample = (RNG.normal(size=(n, 5)) @ np.tri(5) for n in (20, 100))
  points[0] += 1000
  expected = -stats.gaussian_kde(sample.T).logpdf(points.T)
  dead = (np.pad(each, ((0, 0), (0, 2))) for each in (points, sample))
  np.testing.assert_allclose(_surprise.minus_log_density(*dead), expected, 1e-6)


def test_training_images_are_the_least_surprising(twins, sample):
  noise = RNG.random((5, 28, 28, 1), "f")
  inputs = data.from_arrays(np.concatenate([sample.train.images[:20], noise]))
  pool = selection.Pool(inputs, twins[0], train=sample.train[:500])
  assert not selection.dsa(pool).scores[:20].any()
  assert set(selection.lsa(pool, features=20).order[:5]) == set(range(20, 25))
  assert sorted(selection.coverage(pool, criterion="kmnc").order) == list(range(25))


def test_the_metrics_of_a_small_ranking_its_best_order_and_all_orders():
  found = selection.assess(np.array([0, 1, 0, 1]))
  assert found.ranking[:2] == pytest.approx((0.375, 4 / 7))
  assert found.ranking[2:] == ([0, 0.5], [0, 0.5], [0, 0, 1, 1, 2])
  assert found.ceiling[:2] == (1 - 2 / 8, 1)
  every = [
    selection.assess(np.array(p)).ranking[:2]
    for p in itertools.permutations([0, 1, 0, 1])
  ]
  np.testing.assert_allclose(found.random[:2], np.mean(every, 0))
  assert (found.fault_share, found.budgets, found.note) == (0.5, [1, 2], None)


def test_the_metrics_say_when_they_cannot_judge():
  none, only = (selection.assess(np.full(9, flag)) for flag in (False, True))
  assert (none.ranking.apfd, none.ranking.rauc, none.ranking.recall) == (None,) * 3
  assert "No input" in none.note
  assert "Every input" in only.note
  assert only.ranking == only.random
  assert selection.assess(np.zeros(0)).faults == 0


@pytest.mark.parametrize(
  ("content", "outcome"),
  [
    ("\ufeffrank,index,score\r\n2,7,0.1\r\n1,3,0.9\r\n,,\r\n".encode(), [3, 7]),
    ('source,Index,"Rank"\n"é, b",7,2\nc,3,1\n'.encode("cp1252"), [3, 7]),
    (b"rank;index;score\n1;3;0,9\n", "separated by commas"),
    ("rank,index\n1,3\n".encode("utf-16"), "UTF-8"),
    (b"rank,index\n1,1.003\n", "thousands separators"),
    (b"rank,index\n1,3\n1,4\n", "two rows one rank"),
    (b"rank,index\n1,3\n2,3\n", "at most once"),
    (b"rank,index\n1,10\n", "0 to 9"),
    (b"", "first line"),
  ],
)
def test_a_ranking_saved_by_a_spreadsheet(tmp_path, content, outcome):
  (tmp_path / "r.csv").write_bytes(content)
  if isinstance(outcome, list):
    assert _ranking.read_ranking(tmp_path / "r.csv", 10).tolist() == outcome
  else:
    with pytest.raises(InputError, match=outcome):
      _ranking.read_ranking(tmp_path / "r.csv", 10)
