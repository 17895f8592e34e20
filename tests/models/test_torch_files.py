"""PyTorch files that are damaged, too large, or would need pickle."""

import json
import zipfile

import numpy as np
import pytest

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats.torch import _archive, _torch

torch = pytest.importorskip("torch")

WEIGHTS = "model_weights_config.json"


def small():
  return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3)).eval()


@pytest.fixture(scope="module")
def good(tmp_path_factory):
  path = tmp_path_factory.mktemp("torch") / "good.pt2"
  sizes = ({0: torch.export.Dim("batch")},)
  example = (torch.rand(2, 1, 4, 4),)
  torch.export.save(torch.export.export(small(), example, dynamic_shapes=sizes), path)
  return path


def edited(good, folder, member, change):
  path = folder / "edited.pt2"
  with zipfile.ZipFile(good) as source, zipfile.ZipFile(path, "w") as target:
    for name in source.namelist():
      data = source.read(name)
      target.writestr(name, change(data) if name.endswith(member) else data)
  return path


def set_in_json(*keys, value):
  def change(data):
    root = part = json.loads(data)
    for key in keys[:-1]:
      part = part[key]
    part[keys[-1]] = value
    return json.dumps(root)

  return change


def set_in_bias(*keys, value):
  return set_in_json("config", "1.bias", *keys, value=value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
  ("name", "save"),
  [
    ("weights.pth", lambda m, p: torch.save(m.state_dict(), p)),
    ("weights.pt2", lambda m, p: torch.save(m.state_dict(), p)),
    ("old.ckpt", lambda m, p: torch.save(m, p, _use_new_zipfile_serialization=False)),
    ("whole.pt", torch.save),
    ("weights.safetensors", lambda _, p: p.write_bytes(b"\2" + bytes(7) + b"{}")),
  ],
)
def test_other_formats_get_the_lines_to_write(name, save, tmp_path):
  save(small(), tmp_path / name)
  with pytest.raises(_errors.InputError, match=rf"(?s){name}.*torch\.export\.save\("):
    _torch.load(tmp_path / name)


def test_an_export_may_have_another_suffix(good, tmp_path):
  (tmp_path / "model.pt").write_bytes(good.read_bytes())
  assert _torch.load(tmp_path / "model.pt").network == _torch.load(good).network


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(share, good, tmp_path):
  data = good.read_bytes()
  (tmp_path / "cut.pt2").write_bytes(data[: int(len(data) * share)])
  with pytest.raises(_errors.InputError, match=r"cut\.pt2.*truncated"):
    _torch.load(tmp_path / "cut.pt2")


@pytest.mark.parametrize(
  ("member", "change", "message"),
  [
    ("weight_0", lambda data: data[:-4], "damaged"),
    ("model.json", lambda _: b"[]", "damaged"),
    ("model.json", set_in_json("schema_version", "major", value=99), "version is 99"),
    (WEIGHTS, set_in_bias("use_pickle", value=True), r"1\.bias is pickled"),
    (WEIGHTS, set_in_bias("path_name", value="missing"), "damaged"),
    (WEIGHTS, set_in_bias("tensor_meta", "strides", 0, "as_int", value=9), "damaged"),
    (WEIGHTS, set_in_bias("tensor_meta", "sizes", 0, "as_int", value=2**40), "limit"),
  ],
)
def test_a_bad_member_is_refused(member, change, message, good, tmp_path):
  with pytest.raises(_errors.InputError, match=message):
    _torch.load(edited(good, tmp_path, member, change))


@pytest.mark.parametrize("limit", ["MAX_UNPACKED", "MAX_GRAPH"])
def test_a_large_archive_is_refused_before_unpacking(limit, good, monkeypatch):
  monkeypatch.setattr(_archive, limit, 1000)
  monkeypatch.delattr(zipfile.ZipFile, "open")
  with pytest.raises(_errors.InputError, match="over the limit"):
    _torch.load(good)


@pytest.mark.parametrize(
  ("member", "change"),
  [
    ("sample_inputs/model.pt", lambda _: b"not a pickle"),
    ("model.json", lambda data: data.replace(b"Symbol(", b"1 / 0 + not Python(")),
  ],
)
def test_samples_and_shape_expressions_go_unread(member, change, good, tmp_path):
  path, x = edited(good, tmp_path, member, change), np.ones((3, 4, 4, 1), np.float32)
  np.testing.assert_array_equal(_torch.load(path)(x), _torch.load(good)(x))
