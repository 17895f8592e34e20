"""What exporters put around a network: its pixels, its classes and its last steps."""

import json

import jax
import numpy as np
import pytest
from test_onnx import Graph, assert_close, floats, images, ints, nchw, onnx, runtime

from twinfuzz_jax import _errors, models
from twinfuzz_jax.models._formats.onnx import _onnx

T, ML = onnx.TensorProto, "ai.onnx.ml"
NAMES = ["plum", "apple", "lime"]
WEIGHTS = (np.arange(72, dtype=np.float32).reshape(24, 3) * 5 % 7 - 3) / 8
X = images(3, (2, 4, 3))
LOGITS = nchw(X).reshape(3, -1) @ WEIGHTS
BINARY = np.pad(LOGITS[:, :1], ((0, 0), (1, 0)))
ONE, HALF = floats(1), floats(0.5)


def export(
  folder, after=None, before=None, takes=(T.FLOAT, ("N", 3, 2, 4)), opset=17, **metadata
):
  """A dense layer between `before(g, x)` and `after(g, logits)`."""
  g, helper = Graph(), onnx.helper
  logits = g.MatMul(g.Flatten(before(g, "x") if before else "x"), WEIGHTS)
  outputs = after(g, logits) if after else logits
  if isinstance(outputs, dict):
    for name, value in outputs.items():
      g.nodes.append(helper.make_node("Identity", [value], [name]))
  graph = helper.make_graph(
    g.nodes,
    "test",
    [helper.make_tensor_value_info("x", *takes)],
    [
      onnx.ValueInfoProto(name=y)
      for y in ([outputs] if isinstance(outputs, str) else outputs)
    ],
    [onnx.numpy_helper.from_array(a, name) for name, a in g.arrays.items()],
  )
  opsets = [helper.make_opsetid("", opset), helper.make_opsetid(ML, 2)]
  model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
  helper.set_model_props(model, metadata)
  onnx.save(onnx.shape_inference.infer_shapes(model), folder / "net.onnx")
  return folder / "net.onnx"


def first(g, z):
  """The logit of a model with one output."""
  return g.MatMul(z, np.float32([[1], [0], [0]]))


def best(g, scores):
  return g.ArgMax(scores, axis=1)


def top(g, scores):
  return g.TopK(scores, ints(2), results=2)


def zipped(g, scores, names=NAMES):
  return g.ZipMap(scores, domain=ML, classlabels_strings=names)


def two_columns(g, p, order=1):
  return g.Concat(*[g.Sub(ONE, p), p][::order], axis=1)


def by_hand(g, z):
  return g.Div(powers := g.Exp(z), g.ReduceSum(powers, ints(1)))


def another_head(g):
  return g.MatMul(g.Flatten("x"), WEIGHTS[::-1])


ENDINGS = {
  "best": (lambda g, z: g.Cast(best(g, g.Softmax(z)), to=T.FLOAT), LOGITS),
  "top": (lambda g, z: top(g, g.Softmax(z)), LOGITS),
  "softmax of top": (lambda g, z: g.Softmax(top(g, z)[0]), LOGITS),
  "best and its logit": (lambda g, z: [best(g, z), g.ReduceMax(z, axes=[1])], LOGITS),
  "confidence": (lambda g, z: g.ReduceMax(g.Softmax(z), axes=[1]), LOGITS),
  "both and energy": (lambda g, z: [g.ReduceLogSumExp(z), g.Softmax(z), z], LOGITS),
  "features": (lambda g, z: [g.nodes[0].output[0], z], LOGITS),
  "features and best": (lambda g, z: [g.nodes[0].output[0], best(g, z)], LOGITS),
  "named": (lambda g, z: {"aux_logits": another_head(g), "output": z}, LOGITS),
  "per cent": (lambda g, z: g.Round(g.Mul(g.Softmax(z), floats(100))), LOGITS),
  "clipped": (lambda g, z: g.Log(g.Clip(g.Softmax(z), floats(1e-7), ONE)), LOGITS),
  "by hand": (by_hand, LOGITS),
  "some classes": (
    lambda g, z: g.Gather(g.Softmax(z), ints(2, 1), axis=1),
    LOGITS[:, :0:-1],
  ),
  "1 - p, p": (lambda g, z: two_columns(g, g.Sigmoid(first(g, z))), BINARY),
  "p, 1 - p": (lambda g, z: two_columns(g, g.Sigmoid(first(g, z)), -1), -BINARY),
  "threshold": (lambda g, z: g.Greater(g.Sigmoid(first(g, z)), HALF), BINARY),
  "swish": (lambda g, z: g.Mul(z, g.Sigmoid(z)), LOGITS / (1 + np.exp(-LOGITS))),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_logits_are_found_behind_the_last_steps(name, tmp_path):
  after, expected = ENDINGS[name]
  assert_close(_onnx.load(export(tmp_path, after))(X), expected)


@pytest.mark.parametrize(
  ("after", "message"),
  [
    (lambda g, z: [z, another_head(g)], "returns 2 float tensors"),
    (lambda g, z: [best(g, z), another_head(g)], "returns 2 float tensors"),
    (lambda g, z: [z, first(g, z)], "returns 2 float tensors"),
    (lambda g, z: [z, g.ArgMin(z, axis=1)], "lowest value"),
    (lambda g, z: g.ReduceMax(z, axes=[1]), "not logits"),
    (lambda g, z: g.Gather(g.Softmax(z), ints(1), axis=1), "not logits"),
    (lambda g, z: g.Mul(g.Softmax(z), floats(1, 1.05, 1)), "not logits"),
    (lambda g, z: g.Greater(g.Sigmoid(first(g, z)), floats(0.7)), "not logits"),
    (lambda g, z: g.Sigmoid(g.ReduceMean(top(g, z)[0], axes=[1])), "supported: TopK"),
  ],
)
def test_no_other_output_is_taken_for_logits(after, message, tmp_path):
  with pytest.raises(_errors.InputError, match=message):
    _onnx.load(export(tmp_path, after))


@pytest.mark.parametrize(
  ("after", "metadata"),
  [
    (zipped, {"names": "['a', 'b', 'c']"}),
    (lambda g, z: g.Gather(np.array(NAMES, object), top(g, z)[1]), {}),
    (
      lambda g, z: g.ArrayFeatureExtractor(
        np.array(NAMES, object), best(g, z), domain=ML
      ),
      {},
    ),
    (
      lambda g, z: g.LabelEncoder(
        best(g, z), domain=ML, keys_int64s=[2, 1, 0], values_strings=NAMES[::-1]
      ),
      {},
    ),
    (lambda g, z: g.Gather(ints(0, 1, 2), best(g, z)), {"labels": "plum, apple, lime"}),
    (None, {"names": str(dict(enumerate(NAMES)))}),
    (None, {"Classes": json.dumps(NAMES)}),
    (None, {"id2label": '{"2": "lime", "0": "plum", "1": "apple"}'}),
    (None, {"class_to_idx": '{"apple": 1, "lime": 2, "plum": 0}'}),
  ],
)
def test_class_names(after, metadata, tmp_path):
  assert _onnx.load(export(tmp_path, after, **metadata)).class_names == tuple(NAMES)


@pytest.mark.parametrize("names", ["['a', 'b']", "{1: 'a', 2: 'b', 3: 'c'}", "[" * 999])
def test_names_that_do_not_fit_are_left_out(names, tmp_path, caplog):
  assert _onnx.load(export(tmp_path, names=names)).class_names == ("0", "1", "2")
  assert "class_names=" in caplog.text


def from_bytes(g, x):
  x = g.Cast(g.Cast(g.Transpose(x, perm=[0, 3, 1, 2]), to=T.INT32), to=T.FLOAT)
  return g.Div(x, floats(255))


BGR, RANGE = {"Image.BitmapPixelFormat": "Bgr8"}, "Image.NominalPixelRange"
PIXELS = {
  "uint8": ({"before": from_bytes, "takes": (T.UINT8, (1, 2, 4, 3))}, X),
  "one picture": (
    {
      "before": lambda g, x: from_bytes(g, g.Unsqueeze(x, ints(0))),
      "takes": (T.UINT8, ("H", "W", 3)),
      "imgsz": "[2, 4]",
    },
    X,
  ),
  "one picture, by planes": (
    {"before": lambda g, x: g.Unsqueeze(x, ints(0)), "takes": (T.FLOAT, (3, 2, 4))},
    X,
  ),
  "scaler": (
    {
      "before": lambda g, x: g.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0]),
      "opset": 7,
    },
    X * 255 / 2 + [1, 2, 3],
  ),
  "bgr": (BGR | {RANGE: "NominalRange_0_255"}, X[..., ::-1] * 255),
  "around zero": ({RANGE.lower(): "normalized_1_1"}, 2 * X - 1),
  "video": ({RANGE: "NominalRange_16_235"}, 16 + 219 * X),
  "standardised": (
    {"mean": "[0.1, 0.2, 0.3]", "std": "0.5"},
    2 * (X - [0.1, 0.2, 0.3]),
  ),
  "standardised bytes": (
    {"mean": "120, 110, 100", "std": "1"},
    X * 255 - [120, 110, 100],
  ),
  "standardised in the graph": (
    {"before": lambda g, x: g.Sub(x, HALF), "mean": "0.5", "std": "1"},
    X - 0.5,
  ),
}


@pytest.mark.parametrize("name", PIXELS)
def test_the_network_gets_the_pixels_that_the_file_asks_for(name, tmp_path):
  settings, pixels = PIXELS[name]
  if "opset" in settings:  # Shape inference stops at ImageScaler.
    settings = settings | {"after": lambda g, z: g.Cast(z, to=T.FLOAT)}
  classifier = _onnx.load(export(tmp_path, **settings))
  assert_close(classifier(X), nchw(pixels).reshape(3, -1) @ WEIGHTS)


@pytest.mark.parametrize(
  ("settings", "message"),
  [
    (
      {"takes": (T.UINT8, (1, 24)), "before": lambda g, x: g.Cast(g.Add(x, x), to=1)},
      "integer pixels",
    ),
    (
      {"takes": (T.INT8, (1, 24)), "before": lambda g, x: g.Cast(x, to=1)},
      "takes int8",
    ),
    ({"Image.ColorSpaceGamma": "Linear"}, "gamma='Linear'"),
    ({RANGE: "Other"}, "range='Other'"),
  ],
)
def test_other_pixels_are_refused(settings, message, tmp_path):
  with pytest.raises(_errors.InputError, match=message):
    _onnx.load(export(tmp_path, **settings), (2, 4, 3))


def test_the_users_settings_replace_the_files(tmp_path):
  path = export(tmp_path, zipped, **BGR, **{RANGE: "Normalized_1_1"})
  given = {"mean": 0, "std": 1, "channel_order": "rgb", "class_names": list("abc")}
  classifier = models.load(path, **given)
  assert classifier.class_names == tuple("abc")
  assert_close(classifier(X), LOGITS)


def test_a_file_is_written_back_whole_and_its_mark_changes_nothing(tmp_path):
  def after(g, z):
    return [best(g, z), zipped(g, g.Softmax(z))]

  path = export(tmp_path, after, from_bytes, (T.UINT8, ("N", 2, 4, 3)), **BGR)
  classifier = models.load(path)
  gradient = jax.grad(lambda x: classifier(x)[0])(X[0])[None, ..., ::-1]
  assert_close(nchw(gradient).ravel(), WEIGHTS[:, 0])
  changed = classifier.replace(params=jax.tree.map(lambda w: -w, classifier.params))
  models.save(changed, tmp_path / "model")
  file, pixels = tmp_path / "model/model.onnx", np.uint8(X * 255)
  session = runtime.InferenceSession(file)
  labels, tables = session.run(None, {"x": pixels[..., ::-1]})
  ours = jax.nn.softmax(changed(pixels / 255))
  assert_close(ours, [[table[name] for name in NAMES] for table in tables])
  np.testing.assert_array_equal(labels[:, 0], ours.argmax(1))
  assert BGR.items() <= session.get_modelmeta().custom_metadata_map.items()

  model = onnx.load(file)
  model.metadata_props.add(key="twinfuzz_jax", value="any")
  onnx.save(model, file)
  for again in map(models.load, (file, file.parent)):
    assert models.fingerprint(again) == models.fingerprint(changed)
    assert again.class_names == tuple(NAMES)


def test_scikit_learns_linear_classifier(tmp_path, caplog):
  def after(g, _):
    x = g.Scaler("x", domain=ML, offset=[0.5], scale=[2.0])
    weights = np.concatenate([-WEIGHTS[:, 0], WEIGHTS[:, 0]]).tolist()
    _, scores = g.LinearClassifier(
      x,
      results=2,
      domain=ML,
      coefficients=weights,
      intercepts=[-0.5, 0.5],
      classlabels_ints=[3, 7],
      post_transform="LOGISTIC",
    )
    return g.Normalizer(scores, domain=ML, norm="L1")

  model = onnx.load(path := export(tmp_path, after, takes=(T.FLOAT, ("N", 24))))
  model.producer_name = "skl2onnx"
  model.graph.output[0].type.tensor_type.elem_type = T.FLOAT
  onnx.save(model, path)
  (theirs,) = runtime.InferenceSession(path).run(None, {"x": X.reshape(3, -1)})
  models.save(_onnx.load(path, X.shape[1:]), tmp_path / "model")
  assert "add layout=NCHW" in caplog.text
  classifier = models.load(tmp_path / "model")
  assert classifier.class_names == ("3", "7")
  assert_close(jax.nn.softmax(classifier(X)), theirs)

  model.metadata_props.add(key="layout", value="NCHW")
  onnx.save(model, path)
  by_planes = X.reshape(3, 3, 2, 4).transpose(0, 2, 3, 1)
  assert_close(jax.nn.softmax(_onnx.load(path, X.shape[1:])(by_planes)), theirs)


def test_a_file_keeps_the_fingerprint_that_release_0_2_gave_it(tmp_path):
  def after(g, z):
    p = g.Softmax(g.Clip(z, floats(0), floats(6)))
    return [best(g, p), p]

  path = export(tmp_path, after, names=str(NAMES), **{RANGE: "Normalized_0_1"})
  assert models.fingerprint(models.load(path)) == "6db174d7a098cdb3"


def test_a_file_that_release_0_2_misread_gets_another_fingerprint(tmp_path):
  path = export(tmp_path, ENDINGS["per cent"][0])
  assert models.fingerprint(_onnx.load(path)) != "4d6bfa07333860e2"


def test_a_folder_opens_though_its_file_is_now_refused(tmp_path):
  models.save(_onnx.load(export(tmp_path)), folder := tmp_path / "model")
  path = export(tmp_path, lambda g, z: [z, g.ArgMin(z, axis=1)], **{RANGE: "Other"})
  path.replace(folder / "model.onnx")
  assert_close(models.load(folder)(X), LOGITS)


def test_a_folder_that_took_a_confidence_for_a_logit_is_refused(tmp_path):
  path = export(tmp_path, lambda g, z: g.ReduceMax(g.Softmax(z), axes=[1]))
  models.save(models.load(path).replace(class_names=("0", "1")), tmp_path / "out")
  with pytest.raises(_errors.InputError, match=r"scores 3 classes, but .* names 2"):
    models.load(tmp_path / "out")
