"""`compare`'s intervals at the ends of the scale, and its curves."""

import csv
import json
import re

import numpy as np
import pytest
from commands import twinfuzz

from twinfuzz_jax import report
from twinfuzz_jax.report import _comparison_plots
from twinfuzz_jax.report._estimate import Estimate


def made(seed=0, white_box=0.5, timeline=(), **config):
  config = {"fuzzer": "a", "seed": seed, "eps": 0.1, "norm": "linf"} | config
  own = {"Seeds tried": 40, "Origins broken": 7 + seed}
  terms = {"dataset": "one", "eps": config["eps"]}
  values = {"": own, "retrained": {"White-box": white_box}}
  source = json.dumps(config)
  return report.Run(source, config, values, dict.fromkeys(values, terms), "", timeline)


def compare(folder, runs, *flags):
  kept = {"format_version": 1, "runs": [run._asdict() for run in runs]}
  (folder / "in.json").write_text(json.dumps(kept))
  return twinfuzz("compare", folder / "in.json", *flags, f"--workdir={folder}/out").out


@pytest.mark.parametrize(
  ("values", "text"),
  [
    ([0.5], "50.0"),
    ([0.4, 0.5, 0.6], "50.0 ± 24.8"),  # 4.303 * 10 / sqrt(3)
    ([0.0, 0.0, 0.0], "0.0 (all equal)"),
    ([0.0, 0.0, 0.03], "1.0 (0.0 to 5.3)"),
    ([1.0, 1.0, 0.97], "99.0 (94.7 to 100.0)"),
    ([0.5, 0.5, 0.5001], "50.0 ± 0.1"),
    ([2.4, 2.5, 2.6], "250.0 ± 24.8"),  # A study's own measure, which is no share.
  ],
)
def test_an_interval_in_words(values, text):
  assert Estimate.of(values, (0, 1)).text(100) == text


def test_no_interval_leaves_the_scale_or_has_no_width():
  generator = np.random.default_rng(0)
  for _ in range(200):
    values = generator.choice([0, 0, 1e-4, 0.02, 0.99, 1], generator.integers(1, 5))
    found = Estimate.of(values, (0, 1))
    assert "± 0.0" not in found.text(100)
    if found.interval:
      assert 0 <= found.interval[0] < found.mean < found.interval[1] <= 1


def test_tables_give_seeds_tried_beside_images_broken(tmp_path):
  printed = compare(tmp_path, [made(s, w) for s, w in enumerate([0, 0, 0.03])])
  assert "| Seeds tried |  | 40 (all equal) |\n| Images broken |  | 8 ± 2 |" in printed
  with (tmp_path / "out/compare.csv").open() as file:
    rows = {row["measure"]: row for row in csv.DictReader(file)}
  assert float(rows["White-box"]["low"]) == 0
  assert rows["Origins broken"]["mean"] == "8.0"


def test_the_mean_timeline_ends_with_the_shortest_run():
  xs, ys = _comparison_plots.mean_timeline([[(2, 100, 20)], [(4, 50, 80)]], 0)
  assert xs[-1] == 2
  np.testing.assert_allclose(ys, 15 * np.array(xs))
  xs, ys = _comparison_plots.mean_timeline([[(2, 100, 20)], [(4, 50, 80)]], 1)
  np.testing.assert_allclose(ys, 0.9 * np.array(xs))


def test_a_curve_follows_each_method_along_the_swept_number():
  runs = [
    made(seed, (1 - eps) / 2 + seed / 10 + lead, fuzzer=name, eps=eps, batch_size=size)
    for name, lead, size in (("a", 0, 512), ("b", 0.25, 2048))
    for eps in (0.3, 0.1)
    for seed in (0, 1)
  ]
  # The batch size only tells the methods apart, so nothing is drawn along it.
  (curves,) = report.swept_curves(runs, ["eps"], ["fuzzer", "eps"], ["batch_size"])
  assert curves.flag == "eps"
  for name, expected in {"a": [0.5, 0.4], "b": [0.75, 0.65]}.items():
    assert list(curves.points[name]) == [0.1, 0.3]
    means = [point["White-box"].mean for point in curves.points[name].values()]
    assert means == pytest.approx(expected)


def test_the_plots_are_written_and_on_the_page(tmp_path):
  runs = [
    made(white_box=beta / 20, timeline=[(1, 10, 5)], **{"fuzzer_args.beta": beta})
    for beta in (-1, 0, 10)
  ]
  compare(tmp_path, runs)
  plots = {file.stem: file.read_text() for file in (tmp_path / "out/plots").iterdir()}
  assert plots.keys() >= {"1-broken_against_time", "1-broken_against_mutations"}
  dots = re.findall(r'cx="(.*?)"', plots["curve1-white_box_against_fuzzer_args_beta"])
  left, middle, right = map(float, dots)
  assert left > 0
  assert (right - middle) / (middle - left) == pytest.approx(10, rel=0.01)
  assert (tmp_path / "out/compare.html").read_text().count("<svg") == len(plots)
