"""The manual's links lead somewhere, and its tutorials run as they are written."""

import pathlib
import re
import shlex

import pytest
from commands import results, twinfuzz

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
  return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
  titles = re.findall(r"^#+ (.*)", prose(page), re.M)
  return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
  for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
    target = page.parent / path if path else page
    assert target.exists(), path
    assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
  assert all(f"(docs/{page.name})" in prose(PAGES[0]) for page in PAGES[1:])


SIZES = pytest.mark.parametrize(
  "small", [pytest.param(True, marks=pytest.mark.documented), False]
)


@pytest.fixture
def follow(tmp_path, monkeypatch):
  """Saves a tutorial's files and runs its commands. Returns what they printed."""
  monkeypatch.chdir(tmp_path)

  def tutorial(name, smaller):
    page = (ROOT / f"docs/tutorial-{name}.md").read_text()
    for old, new in smaller.items():
      assert old in page
      page = page.replace(old, new)
    for file, text in re.findall(
      r"Save\s+this\s+as\s+`(.*?)`:\s*```\w+\n(.*?)```", page, re.S
    ):
      pathlib.Path(file).write_text(text)
    return [
      twinfuzz(*shlex.split(line, comments=True), code=int("Exits with 1" in line)).out
      for line in re.findall(r"^twinfuzz (.*)", page, re.M)
    ]

  return tutorial


@pytest.mark.slow
@SIZES
def test_the_engineers_tutorial(follow, small):
  smaller = {
    "--epochs=8": "--epochs=4",
    "--dataset=sample": "--dataset=sample --test_size=200",
    "--max_seconds=60": "--threats=contrast,impulse_noise",
    "camera --harden_epochs=20": "contrast,impulse_noise --harden_epochs=4",
  }
  _, _, hardened, _, _ = follow("engineer", smaller if small else {})
  assert "Ship models/hardened" in hardened
  before, after = (
    results(f"runs/{n}")["models"]["model"] for n in ("regression", "after")
  )
  assert after["white_box"]["worst_case"] > before["white_box"]["worst_case"]
  assert results("runs/regression")["baseline"]["falls"]
  assert any(pathlib.Path("runs/scan/breaking_points").glob("*.png"))


@pytest.mark.slow
@SIZES
def test_the_researchers_tutorial(follow, small):
  smaller = {
    "train_size = 3000": 'train_size = 1000\ntest_size = 200\nmodel = "lenet1"'
  }
  smaller |= {"seed = [0, 1, 2]": "seed = [0, 1]"}
  tables = follow("researcher", smaller if small else {})[2]
  assert "| control | noise | twinfuzz | margin |" in tables
  assert all(f"| {row} |" in tables for row in ("Images broken", "Transfer, pgd"))
  broken = {
    name: results(f"runs/study/seed=0,{name}")["fuzz"]["origins_broken"]
    for name in ("noise", "margin")
  }
  assert broken["margin"] > broken["noise"]
  assert pathlib.Path("runs/tables/plots/1-broken_against_time.svg").exists()
  assert pathlib.Path("runs/curve/plots/curve1-white_box_against_eps.svg").exists()
