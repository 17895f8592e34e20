"""Imported ONNX models, against onnxruntime."""

import inspect
import tracemalloc

import jax
import numpy as np
import pytest

from twinfuzz_jax import _errors, data, kernels, models, training
from twinfuzz_jax.models._formats.onnx import _onnx, _translate

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

SHAPE = (7, 6, 4)
NCHW = ("N", 4, 7, 6)
RNG = np.random.default_rng(0)


def normal(*shape):
  return RNG.normal(0, 0.5, shape).astype(np.float32)


def ints(*values):
  return np.array(values, np.int64)


def floats(*values):
  return np.array(values, np.float32)


class Graph:
  """`g.Relu(x)` adds a node. Arrays become initialisers."""

  def __init__(self):
    self.nodes, self.arrays = [], {}

  def name(self, value):
    if isinstance(value, str):
      return value
    self.arrays[name := f"w{len(self.arrays)}"] = np.asarray(value)
    return name

  def __getattr__(self, op):
    def add(*inputs, results=1, **attributes):
      names = [f"{op}{len(self.nodes)}_{i}" for i in range(results)]
      inputs = list(map(self.name, inputs))
      self.nodes.append(onnx.helper.make_node(op, inputs, names, **attributes))
      return names[0] if results == 1 else names

    return add


def write(folder, build, sizes=NCHW, opset=18, dtype=np.float32, producer="", **saving):
  g, helper = Graph(), onnx.helper
  outputs, kind = build(g, "x"), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
  graph = helper.make_graph(
    g.nodes,
    "test",
    [helper.make_tensor_value_info("x", kind, sizes)],
    [helper.make_tensor_value_info(y, kind, None) for y in jax.tree.leaves(outputs)],
    [
      onnx.numpy_helper.from_array(a.astype(dtype) if a.dtype == "f" else a, name)
      for name, a in g.arrays.items()
    ],
  )
  opsets = [helper.make_opsetid("", opset)]
  model = helper.make_model(
    graph, opset_imports=opsets, ir_version=10, producer_name=producer
  )
  onnx.save(model, folder / "net.onnx", **saving)
  return folder / "net.onnx"


def run(path, x):
  options = runtime.SessionOptions()
  options.intra_op_num_threads = 1
  return runtime.InferenceSession(path, options).run(None, {"x": x})[0]


def images(count=3, shape=SHAPE):
  return np.random.default_rng(1).random((count, *shape), np.float32)


def nchw(x):
  return x.transpose(0, 3, 1, 2)


def assert_close(ours, theirs, tolerance=1e-4):
  assert np.abs(theirs).max() > 0
  np.testing.assert_allclose(
    ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max()
  )


def network(g, x):
  x = g.Div(g.Sub(x, normal(1, 4, 1, 1)), floats(0.5))
  x = g.Conv(x, normal(5, 4, 3, 3), normal(5), strides=[2, 2], auto_pad="SAME_UPPER")
  x = g.Tanh(
    g.BatchNormalization(x, normal(5), normal(5), normal(5), 1 + normal(5) ** 2)
  )
  batch = g.Gather(g.Shape(x), ints(0))
  x = g.Reshape(x, g.Concat(batch, ints(-1), axis=0))
  x = g.Sigmoid(g.Add(g.MatMul(x, normal(60, 8)), normal(8)))
  return g.Gemm(g.Dropout(x), normal(3, 8), normal(3), transB=1)


def branch(op):
  value = onnx.helper.make_tensor_value_info(op, onnx.TensorProto.FLOAT, None)
  return onnx.helper.make_graph(
    [onnx.helper.make_node(op, ["x"], [op])], op, [], [value]
  )


def rows(g, x):
  return g.Reshape(x, ints(0, 4, 42))


def resize(scales=(), sizes=None, how="half_pixel", **attributes):
  given = ["", ints(*sizes)] if sizes else [floats(*scales)]
  return lambda g, x: g.Resize(
    x, "", *given, coordinate_transformation_mode=how, axes=[2, 3], **attributes
  )


WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2]}
SIMPLE = (
  "Abs",
  "Ceil",
  "Cos",
  "Elu",
  "Erf",
  "Exp",
  "Floor",
  "HardSigmoid",
  "HardSwish",
)
OPERATIONS = {
  7: [
    lambda g, x: g.Softmax(x),
    lambda g, x: g.LogSoftmax(x, axis=2),
    lambda g, x: g.Clip(x, min=-1.0, max=2.0),
    lambda g, x: g.Pad(x, pads=[0, 1, 2, 0, 0, 0, 1, 3], value=0.5),
    lambda g, x: g.Slice(x, starts=[1, -3], ends=[9, -1], axes=[1, 3]),
    lambda g, x: g.Squeeze(g.Unsqueeze(x, axes=[1, 5]), axes=[5]),
    lambda g, x: g.ReduceMean(x, axes=[1, 3], keepdims=0),
    lambda g, x: g.Split(x, split=[1, 3], axis=1, results=2)[1],
    lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 3.0]),
    lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 2.0], mode="linear"),
    lambda g, x: g.LRN(x, size=3, alpha=0.3),
    lambda g, x: g.Dropout(x, ratio=0.3),
    lambda g, x: g.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
  ],
  10: [
    lambda g, x: g.Resize(x, floats(1, 1, 0.6, 0.7)),
    lambda g, x: g.Resize(x, floats(1, 1, 0.8, 1.7)),
    lambda g, x: g.Resize(x, floats(1, 1, 0.6, 1.5), mode="linear"),
  ],
  18: [
    *(lambda g, x, op=op: getattr(g, op)(x) for op in SIMPLE),
    lambda g, x: g.Sum(g.Selu(x), g.Celu(x, alpha=2.0), g.Mish(x), g.Softsign(x)),
    lambda g, x: g.Mean(g.LeakyRelu(x), g.PRelu(x, normal(4, 1, 1)), g.Softplus(x)),
    lambda g, x: g.Max(
      g.Min(x, floats(2)), g.Pow(x, floats(3)), g.Clip(x, "", floats(1))
    ),
    lambda g, x: g.Where(g.Not(g.Less(x, floats(0))), g.Sqrt(g.Abs(x)), floats(3)),
    lambda g, x: g.Conv(x, normal(6, 2, 2, 3), group=2, pads=[1, 0, 0, 2]),
    lambda g, x: g.Conv(x, normal(2, 4, 2, 2), strides=[2, 1], auto_pad="SAME_LOWER"),
    lambda g, x: g.Conv(x, normal(8, 1, 3, 3), group=4, dilations=[2, 1]),
    lambda g, x: g.Conv(rows(g, x), normal(2, 4, 5), pads=[2, 1], strides=[3]),
    lambda g, x: g.MaxPool(x, **WINDOW, pads=[1, 0, 0, 1], ceil_mode=1),
    lambda g, x: g.MaxPool(x, **WINDOW, auto_pad="SAME_UPPER"),
    lambda g, x: g.MaxPool(rows(g, x), kernel_shape=[3]),
    lambda g, x: g.AveragePool(x, **WINDOW, pads=[0, 1, 2, 0]),
    lambda g, x: g.AveragePool(x, **WINDOW, pads=[0, 1, 2, 0], count_include_pad=1),
    lambda g, x: g.AveragePool(x, kernel_shape=[3, 3]),
    lambda g, x: g.Add(g.GlobalAveragePool(x), g.GlobalMaxPool(x)),
    lambda g, x: g.InstanceNormalization(rows(g, x), normal(4), normal(4)),
    lambda g, x: g.LayerNormalization(x, normal(7, 6), normal(7, 6), axis=2),
    lambda g, x: g.LpNormalization(x, axis=1),
    lambda g, x: g.Softmax(x, axis=1),
    lambda g, x: g.Add(g.ReduceL2(x, ints(2)), g.ReduceLogSumExp(x, ints(-1))),
    lambda g, x: g.Sub(g.ReduceSumSquare(x, ints(1)), g.ReduceMin(x, ints(2, 3))),
    lambda g, x: g.Slice(x, ints(-1, 0), ints(-99, 2**62), ints(2, 3), ints(-2, 4)),
    lambda g, x: g.Gather(x, np.array([[0, -1], [2, 2]]), axis=2),
    lambda g, x: g.Gather(x, np.array(-1), axis=1),
    lambda g, x: g.Split(x, axis=2, num_outputs=2, results=2)[1],
    lambda g, x: g.Pad(x, ints(2, 1), "", ints(-1), mode="reflect"),
    lambda g, x: g.Tile(g.Transpose(x, perm=[0, 3, 1, 2]), ints(1, 2, 1, 1)),
    lambda g, x: g.Expand(g.ReduceMax(x, ints(1)), ints(3, 1, 1)),
    lambda g, x: g.SpaceToDepth(g.Pad(x, ints(0, 1), "", ints(2)), blocksize=2),
    lambda g, x: g.Einsum(x, normal(6, 2), equation="nchw,wk->nkc"),
    lambda g, x: g.Gemm(g.Flatten(x), normal(168, 2), normal(2), alpha=0.5, beta=2.0),
    lambda g, x: g.Mul(x, g.Cast(g.Range(*map(np.array, (0, 6, 1))), to=1)),
    lambda g, x: g.If(
      g.Equal(g.Gather(g.Shape(x), ints(1)), ints(4)),
      then_branch=branch("Neg"),
      else_branch=branch("Abs"),
    ),
    resize([1.5, 0.7]),
    lambda g, x: resize([1, 0.7], mode="linear")(g, g.Tile(x, ints(1, 1, 1, 5))),
    resize(sizes=[5, 9], mode="linear", keep_aspect_ratio_policy="not_smaller"),
    lambda g, x: g.Clip(x, floats(2), floats(1)),
    lambda g, x: g.Mul(x, g.Elu(normal(6))),
    resize([2, 2], how="asymmetric", nearest_mode="floor"),
    resize(sizes=[4, 11], mode="linear"),
    resize(sizes=[4, 11], mode="linear", how="align_corners"),
    resize(sizes=[3, 4], mode="linear", antialias=1, exclude_outside=1),
    resize(sizes=[9, 5], mode="cubic", how="pytorch_half_pixel"),
    resize([2, 2], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
  ],
  23: [
    lambda g, x: g.Add(g.Gelu(x), g.Gelu(x, approximate="tanh")),
    lambda g, x: g.GroupNormalization(x, normal(4), normal(4), num_groups=2),
    lambda g, x: g.RMSNormalization(x, normal(6)),
    lambda g, x: g.Attention(x, g.Tanh(x), x, is_causal=1),
    lambda g, x: g.Attention(*[rows(g, x)] * 3, q_num_heads=2, kv_num_heads=2),
  ],
}


@pytest.mark.parametrize("opset", OPERATIONS)
def test_operators(opset, tmp_path):
  def each(g, x):
    x = g.Sub(g.Mul(x, floats(8)), floats(4))
    return [g.Flatten(operation(g, x)) for operation in OPERATIONS[opset]]

  path = write(tmp_path, lambda g, x: g.Concat(*each(g, x), axis=1), opset=opset)
  ours, theirs = np.asarray(_onnx.load(path)(images())), run(path, nchw(images()))
  np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_derivatives_match_finite_differences(tmp_path):
  path = write(tmp_path, network)
  classifier, x = models.load(path), images(1)[0]
  direction, h = np.sign(normal(*SHAPE)), 1e-3
  slope = jax.jit(lambda x: jax.jvp(classifier, (x,), (direction,))[1])
  ends = np.stack([x + h * direction, x - h * direction])
  assert_close(slope(x), -np.diff(run(path, nchw(ends)), axis=0)[0] / (2 * h), 1e-2)
  fol = jax.jit(jax.value_and_grad(lambda x: kernels.fol(classifier, x, 0)))
  expected = (fol(ends[0])[0] - fol(ends[1])[0]) / (2 * h)
  assert_close(np.sum(fol(x)[1] * direction), expected, 2e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-2)])
def test_training_changes_the_weights_and_they_are_written_back(
  dtype, tolerance, tmp_path
):
  path = write(tmp_path, lambda g, x: g.Softmax(network(g, x)), dtype=dtype)
  classifier, x = models.load(path), images()
  assert (classifier.source_format, classifier.input_shape) == ("onnx", SHAPE)
  kinds = "conv norm activation dense activation dense"
  assert [layer.kind for layer in classifier.layers] == kinds.split()
  # The preprocessing is neither trained nor saved.
  assert (len(classifier.params), len(classifier.state)) == (8, 2)

  split = data.from_arrays(images(8), np.arange(8) % 3)
  changed = training.train(classifier, split, training.Recipe(epochs=3))
  before, after = (c.params | c.state for c in (classifier, changed))
  assert all((before[name] != after[name]).any() for name in before)
  models.save(changed, tmp_path / "model")
  theirs = run(tmp_path / "model/model.onnx", nchw(x).astype(dtype))
  assert_close(jax.nn.softmax(changed(x)), theirs, tolerance)
  restored = models.load(tmp_path / "model")
  assert restored.network == classifier.network
  np.testing.assert_array_equal(restored(x), changed(x))


def test_clip_passes_the_gradient_of_black_and_white_pixels(tmp_path):
  weights = normal(168, 2)
  path = write(
    tmp_path, lambda g, x: g.MatMul(g.Flatten(g.Clip(x, floats(0), floats(1))), weights)
  )
  classifier = _onnx.load(path)
  gradient = jax.grad(lambda x: classifier(x)[0])(images(1).round()[0])
  np.testing.assert_array_equal(nchw(gradient[None]).ravel(), weights[:, 0])
  assert [layer.kind for layer in classifier.layers] == ["activation", "dense"]


def test_statistics_that_layers_share_are_the_same_in_training(tmp_path):
  def build(g, x):
    zeros, ones = g.name(np.zeros(4, "f")), g.name(np.ones(4, "f"))
    x = g.BatchNormalization(x, normal(4), normal(4), zeros, ones)
    x = g.BatchNormalization(x, normal(4), normal(4), g.Identity(zeros), ones)
    return g.MatMul(g.Flatten(x), normal(168, 3))

  classifier, x = _onnx.load(write(tmp_path, build)), images()
  trained = jax.jit(lambda x: classifier.apply(x, key=jax.random.key(0)))(x)
  assert_close(classifier.replace(state=trained.state)(x), trained.logits)


def test_no_translation_can_swallow_an_attribute():
  for op, translation in _translate.OPERATORS.items():
    assert not inspect.getfullargspec(translation).varkw, op


def doubled(g, x, times):
  for _ in range(times):
    x = g.Concat(x, x, axis=0)
  return x


def many_copies(g):
  block = g.ConstantOfShape(ints(2**22))
  return g.Sum(*(g.ReduceMax(g.Neg(block)) for _ in range(200)))


HUGE = {
  "fill": lambda g: g.ConstantOfShape(ints(2**15, 2**15)),
  "expand": lambda g: g.Expand(floats(1), ints(2**15, 2**15)),
  "tile": lambda g: g.Tile(normal(2**10), ints(2**20)),
  "range": lambda g: g.Cast(g.Range(*np.int32([-2e9, 2e9, 4])), to=1),
  "pad": lambda g: g.Pad(floats(1), ints(0, 2**30)),
  "broadcast": lambda g: g.Add(normal(2**15, 1), normal(2**15)),
  "gather": lambda g: g.Gather(normal(1, 2**15), np.zeros(2**15, int)),
  "one_hot": lambda g: g.OneHot(ints(0, 1), ints(2**29), floats(0, 1)),
  "resize": lambda g: g.Resize(floats(1, 2), "", floats(2**29)),
  "product": lambda g: g.MatMul(normal(2**15, 1), normal(1, 2**15)),
  "doubling": lambda g: doubled(g, floats(1), 30),
  "many": many_copies,
}


@pytest.mark.parametrize("kind", HUGE)
def test_a_small_file_cannot_ask_for_gigabytes_of_constants(kind, tmp_path):
  def build(g, x):
    return g.Add(g.MatMul(g.Flatten(x), normal(168, 3)), g.ReduceMax(HUGE[kind](g)))

  path = write(tmp_path, build)
  tracemalloc.start()
  try:
    with pytest.raises(
      _errors.InputError, match=r"constants would take over 2\d\d MiB"
    ):
      _onnx.load(path)
    assert tracemalloc.get_traced_memory()[1] < 2**28
  finally:
    tracemalloc.stop()


def test_other_sizes_are_limited_too(tmp_path):
  path = write(tmp_path, lambda g, x: g.Tile(x, ints(1, 1, 2**11, 2**11)))
  with pytest.raises(_errors.InputError, match=r"Tile.*limit is 268,435,456"):
    _onnx.load(path)
  with pytest.raises(_errors.InputError, match="limit is 268,435,456"):
    _onnx.load(write(tmp_path, dense, (1, 3, 2**14, 2**14)))

  model = onnx.load(write(tmp_path, lambda g, x: g.F0(x, domain="own")))
  for i in range(30):
    twice = [
      onnx.helper.make_node(f"F{i + 1}", [a], [b], domain="own")
      for a, b in ("xy", "yz")
    ]
    model.functions.append(
      onnx.helper.make_function("own", f"F{i}", "x", "z", twice, [])
    )
  onnx.save(model, path)
  with pytest.raises(_errors.InputError, match="over 131,072 nodes"):
    _onnx.load(path)


def dense(g, x):
  return g.MatMul(g.Flatten(x), normal(48, 3))


def transposed(g, x):
  return dense(g, g.Conv(g.Transpose(x, perm=[0, 3, 1, 2]), normal(3, 3, 1, 1)))


def flat(x):
  return x.reshape(len(x), -1)


@pytest.mark.parametrize(
  ("build", "sizes", "producer", "shape", "arrange"),
  [
    (transposed, ("N", 4, 4, 3), "", (4, 4, 3), np.asarray),
    (transposed, ("N", "H", "W", "C"), "", (2, 8, 3), np.asarray),
    (dense, (3, 1, 6, 8), "", (6, 8, 1), nchw),
    (dense, ("N", 6, 8), "", (6, 8, 1), lambda x: x[..., 0]),
    (dense, ("N", 48), "pytorch", (4, 4, 3), lambda x: flat(nchw(x))),
    (dense, ("N", 48), "tf2onnx", (2, 8, 3), flat),
    (dense, ("N", 1, 48), "", (6, 8, 1), lambda x: flat(x)[:, None]),
  ],
)
def test_any_layout_of_the_input(build, sizes, producer, shape, arrange, tmp_path):
  path, x = write(tmp_path, build, sizes, producer=producer), images(3, shape)
  classifier = _onnx.load(path, shape)
  assert classifier.input_shape == shape
  assert_close(classifier(x), run(path, arrange(x)))


def test_a_fixed_batch_with_a_class_token_takes_any_batch(tmp_path):
  def build(g, x):
    x = g.Reshape(g.Conv(x, normal(4, 4, 1, 1)), ints(3, 4, 42))
    x = g.Concat(np.tile(normal(1, 1, 42), (3, 1, 1)), x, axis=1)
    return g.MatMul(g.Reshape(g.Softmax(x, axis=1), ints(3, -1)), normal(210, 3))

  path = write(tmp_path, build, (3, *NCHW[1:]))
  assert_close(_onnx.load(path)(images()[:2]), run(path, nchw(images()))[:2])


def test_one_sigmoid_output_is_two_classes(tmp_path):
  path = write(tmp_path, lambda g, x: g.Sigmoid(g.MatMul(g.Flatten(x), normal(168, 1))))
  ours = jax.nn.softmax(_onnx.load(path)(images()))
  assert_close(ours[:, 1:], run(path, nchw(images())))


@pytest.mark.parametrize("location", ["data.bin", "../data.bin", "link", "missing"])
def test_external_data_must_lie_in_the_models_folder(location, tmp_path):
  (folder := tmp_path / "net").mkdir()
  saving = {"save_as_external_data": True, "location": "data.bin", "size_threshold": 64}
  path = write(folder, network, **saving)
  expected = run(path, nchw(images()))
  (tmp_path / "data.bin").write_bytes((folder / "data.bin").read_bytes())
  (folder / "link").symlink_to(tmp_path / "data.bin")
  model = onnx.load(path, load_external_data=False)
  for tensor in model.graph.initializer:
    for entry in (e for e in tensor.external_data if e.key == "location"):
      entry.value = location
  path.write_bytes(model.SerializeToString())
  if location == "data.bin":
    assert_close(_onnx.load(path)(images()), expected)
  else:
    with pytest.raises(_errors.InputError, match="inside the model's folder"):
      _onnx.load(path)


@pytest.mark.parametrize(
  ("build", "settings", "message"),
  [
    (lambda g, x: g.Det(g.Atan(g.Relu(x))), {}, "supported: Atan, Det"),
    (lambda g, x: g.Gelu(x, domain="com.microsoft"), {}, "supported: com.microsoft"),
    (
      lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x)),
      {},
      "quantised.*no gradient",
    ),
    (lambda g, x: [g.Flatten(x), g.Relu(x)], {}, "returns 2 float tensors"),
    (lambda g, x: g.Relu(x), {}, "not a score for each class"),
    (lambda g, x: g.Dropout(x, floats(0.5), np.array(True)), {}, "training mode"),
    (lambda g, x: g.Relu("nothing"), {}, "'nothing' is missing"),
    (dense, {}, r"shape \(7, 6, 4\), because of MatMul"),
    (dense, {"sizes": ("N", 3, "H", "W")}, "what size of image"),
    (dense, {"sizes": ("N", 50)}, "no square image"),
    (dense, {"dtype": np.uint8}, "nothing that shows its classes' scores"),
    (lambda g, x: g.Softmax(x, order=1), {}, "attribute order is not"),
    (lambda g, x: g.Cast(x, to=1, exact=1), {}, "attribute exact is not"),
    (lambda g, x: g.Add(x, g.Abs(floats(1), exact=1)), {}, "attribute exact is not"),
    (lambda g, x: g.Gelu(x, approximate="fast"), {}, "approximate='fast' is not"),
    (lambda g, x: g.MaxPool(x, **WINDOW, auto_pad="SAME"), {}, "auto_pad='SAME' is"),
    (lambda g, x: g.Attention(x, x, x, left_window_size=2), {}, "left_window_size=2"),
    (lambda g, x: g.Add(x, g.RandomNormal(shape=[1])), {}, "supported: RandomNormal"),
    (dense, {"opset": 6}, "opset 6"),
  ],
)
def test_other_graphs_are_refused(build, settings, message, tmp_path):
  with pytest.raises(_errors.InputError, match=message):
    models.load(write(tmp_path, build, **settings))


@pytest.mark.parametrize("length", [0, 900])
def test_a_truncated_file_is_named(length, tmp_path):
  path = write(tmp_path, network)
  path.write_bytes(path.read_bytes()[:length])
  with pytest.raises(_errors.InputError, match=r"net\.onnx: it is truncated"):
    models.load(path)
