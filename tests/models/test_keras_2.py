"""Files laid out as each generation of Keras 2 wrote them, against NumPy."""

import json
import zipfile

import numpy as np
import pytest
from test_keras import L, assert_close, changed, h5py, small

from twinfuzz_jax import _errors, models

SHAPE = (6, 6, 3)
RNG = np.random.default_rng(0)
X = RNG.random((3, *SHAPE), np.float32)
KERNEL, BIAS, MATRIX = (
  RNG.normal(size=shape).astype("f") for shape in ((3, 3, 3, 2), (2,), (32, 4))
)
# Gamma, beta, mean and variance, for each of two layers.
NORMS = RNG.uniform(0.5, 2, (2, 4, 3)).astype("f")
NORM_NAMES = ("gamma", "beta", "moving_mean", "moving_variance")
TAKES = {"batch_input_shape": [None, *SHAPE], "dtype": "float32"}
# Keras 3 rejects the `dtype`.
DRAWN = {"class_name": "GlorotUniform", "config": {"seed": None, "dtype": "float32"}}


def layer(kind, name, *inputs, **settings):
  calls = [[[source, 0, 0, {}] for source in inputs]] if inputs else []
  config = {"name": name, "trainable": True, **settings}
  if kind == "InputLayer":
    del config["trainable"]
  return {"class_name": kind, "name": name, "config": config, "inbound_nodes": calls}


def conv(*inputs, **settings):
  usual = {"filters": 2, "kernel_size": [3, 3], "strides": [1, 1], "padding": "valid"}
  usual |= {"activation": "relu", "kernel_initializer": DRAWN}
  return layer("Conv2D", "conv", *inputs, **usual | settings)


def head(*inputs):
  flat = ["flat"] if inputs else []
  return [
    layer("Flatten", "flat", *inputs),
    layer("Dense", "dense", *flat, units=4, activation="softmax", use_bias=False),
  ]


def listed(*layers):
  """A Sequential model until Keras 2.2.2."""
  parts = [{key: x[key] for key in ("class_name", "config")} for x in layers]
  return {"class_name": "Sequential", "config": parts}


def sequential(*layers, name="model"):
  config = {"name": name, "layers": listed(*layers)["config"]}
  return {"class_name": "Sequential", "config": config}


def functional(*layers, kind="Model"):
  ends = {"input_layers": [["x", 0, 0]], "output_layers": [[layers[-1]["name"], 0, 0]]}
  first = layer("InputLayer", "x", sparse=False, **TAKES)
  config = {"name": "model", "layers": [first, *layers], **ends}
  return {"class_name": kind, "config": config}


WEIGHTS = {
  "conv": {"conv/kernel:0": KERNEL, "conv/bias:0": BIAS},
  "flat": {},
  "dense": {"dense/kernel:0": MATRIX},
}


def write(folder, config, weights=WEIGHTS, version="2.3.1", backend="tensorflow"):
  with h5py.File(folder / "old.h5", "w") as file:
    root = file.create_group("model_weights")
    for group in (file, root):
      group.attrs.update(keras_version=np.bytes_(version), backend=np.bytes_(backend))
    file.attrs["model_config"] = np.bytes_(json.dumps(config))
    file["optimizer_weights/iterations:0"] = 7
    root.attrs["layer_names"] = np.array(list(weights), "S")
    for name, arrays in weights.items():
      root.create_group(name).update(arrays)
      root[name].attrs["weight_names"] = np.array(list(arrays), "S")
  return folder / "old.h5"


def correlated(x, kernel=KERNEL):
  windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
  return np.einsum("bhwcij,ijco->bhwo", windows, kernel) + BIAS


def logits(x, kernel=KERNEL):
  return np.maximum(correlated(x, kernel), 0).reshape(len(x), -1) @ MATRIX


def contents(path):
  """Every attribute of a file, and every data set."""
  attributes, arrays = {}, {}

  def note(name, item):
    attributes.update({(name, k): np.array(v).tolist() for k, v in item.attrs.items()})
    if isinstance(item, h5py.Dataset):
      arrays[name] = item[()]

  with h5py.File(path) as file:
    note("", file)
    file.visititems(note)
  return attributes, arrays


GENERATIONS = {
  "2.0.8": listed(conv(**TAKES), *head()),
  "2.1.6-tf": functional(conv("x"), *head("conv")),
  "2.2.4-tf": sequential(conv(**TAKES), *head()),
  "2.3.1": sequential(conv(**TAKES), *head()),
  "2.4.0": sequential(layer("InputLayer", "x", **TAKES), conv(**TAKES), *head()),
  "2.15.0": functional(conv("x", groups=1), *head("conv"), kind="Functional"),
}


@pytest.mark.parametrize("version", GENERATIONS)
def test_a_file_is_read_and_written_back_in_its_own_layout(version, tmp_path):
  path = write(tmp_path, GENERATIONS[version], version=version)
  classifier = models.load(path)
  assert_close(classifier(X), logits(X))

  tuned, back = changed(classifier), tmp_path / "out/model.h5"
  models.save(tuned, back.parent, trained_on=["abc"])
  (attributes, arrays), (new_attributes, new_arrays) = map(contents, (path, back))
  assert new_attributes == attributes | {("", "twinfuzz_jax"): '["abc"]'}
  assert new_arrays.keys() == arrays.keys()
  for name, array in arrays.items():
    assert_close(new_arrays[name], array * 1.1 + 0.01 if array.ndim else array)
  copied = back.rename(tmp_path / "copy.hdf5")
  assert models.trained_on(copied) == ["abc"]
  assert_close(models.load(copied)(X), tuned(X))


def test_a_model_saved_without_its_input_asks_for_the_size(tmp_path):
  path = write(tmp_path, sequential(conv(), *head()), version="2.2.4-tf")
  with pytest.raises(_errors.InputError, match="`input_shape="):
    models.load(path)
  models.save(models.load(path, input_shape=SHAPE), tmp_path / "out")
  assert_close(models.load(tmp_path / "out")(X), logits(X))


def test_theano_s_kernels_are_mirrored_both_ways(tmp_path):
  classifier = models.load(write(tmp_path, GENERATIONS["2.0.8"], backend="theano"))
  assert_close(classifier(X), logits(X, KERNEL[::-1, ::-1]))
  models.save(classifier, tmp_path / "out")
  arrays = contents(tmp_path / "out/model.h5")[1]
  np.testing.assert_array_equal(arrays["model_weights/conv/conv/kernel:0"], KERNEL)


def test_weights_of_a_nested_model_go_by_name_whatever_was_frozen(tmp_path):
  norms = [layer("BatchNormalization", name, axis=[3]) for name in "ab"]
  norms[0]["config"] |= TAKES
  config = sequential(sequential(*norms, name="base"), conv(), *head())
  # In the order of a frozen model, though the configuration does not say so.
  base = {
    f"{owner}/{name}:0": array
    for owner, arrays in zip("ab", NORMS, strict=True)
    for name, array in zip(NORM_NAMES, arrays, strict=True)
  }
  x = X
  for gamma, beta, mean, variance in NORMS:
    x = gamma * (x - mean) / np.sqrt(variance + 1e-3) + beta
  classifier = models.load(write(tmp_path, config, {"base": base} | WEIGHTS))
  assert_close(classifier(X), logits(x))
  models.save(classifier, tmp_path / "out")
  arrays = contents(tmp_path / "out/model.h5")[1]
  for name, array in base.items():
    np.testing.assert_array_equal(arrays[f"model_weights/base/{name}"], array)


def operator(op, constants, **attributes):
  """A call of TensorFlow, as it was stored until 2.3."""
  node = {"op": op, "attr": attributes}
  return layer("TensorFlowOpLayer", "step", "x", node_def=node, constants=constants)


def function(name, kind="TFOpLambda", **keywords):
  call = layer(kind, "step", function=name)
  return call | {"inbound_nodes": [["x", 0, 0, keywords]]}


def step(kind, **settings):
  return layer(kind, "step", "x", **settings)


def standardised(x, axes):
  return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)


MASKS = {"ellipsis_mask": {"i": "1"}, "begin_mask": {"i": "2"}, "end_mask": {"i": "2"}}
REVERSAL = [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}]
STEPS = {
  "hard sigmoid": (step("Activation", activation="hard_sigmoid"), 0.2 * X + 0.5),
  "threshold": (step("ThresholdedReLU", theta=0.5), X * (X > 0.5)),
  "cap": (step("ReLU", max_value={"type": "ndarray", "value": 0.5}), X.clip(0, 0.5)),
  "several axes": (
    step("LayerNormalization", axis=[1, 2], center=False, scale=False),
    standardised(X, (1, 2)),
  ),
  "division": (operator("RealDiv", {"1": 4.0}), X / 4),
  "bias": (function("nn.bias_add", bias=[1, 2, 3]), X + np.arange(1, 4)),
  "reversal by operator": (
    operator("StridedSlice", {"1": [0, 0], "2": [0, 0], "3": [1, -1]}, **MASKS),
    X[..., ::-1],
  ),
  "reversal by function": (
    function("__operators__.getitem", "SlicingOpLambda", slice_spec=REVERSAL),
    X[..., ::-1],
  ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_the_meaning_that_keras_2_gave_it(name, tmp_path):
  first, expected = STEPS[name]
  config = functional(first, conv("step"), *head("conv"))
  assert_close(models.load(write(tmp_path, config))(X), logits(expected))


@pytest.mark.parametrize(
  ("version", "shift"), [("2.3.1", 0), ("2.2.4-tf", -0.25), ("2.15.0", -0.25)]
)
def test_bilinear_upsampling_samples_as_its_release(version, shift, tmp_path, caplog):
  up = layer("UpSampling2D", "up", size=[1, 2], interpolation="bilinear")
  up["config"]["batch_input_shape"] = [None, 6, 3, 3]
  path = write(tmp_path, sequential(up, conv(), *head()), version=version)
  x, places = X[:, :, :3], np.arange(6) / 2 + shift
  wide = np.apply_along_axis(lambda row: np.interp(places, range(3), row), 2, x)
  assert_close(models.load(path)(x), logits(wide))
  assert ("does not say which" in caplog.text) == (version == "2.2.4-tf")


STRIDED = listed(conv(padding="same", strides=[2, 2], **TAKES), *head())


@pytest.mark.parametrize(
  ("config", "settings", "message"),
  [
    (GENERATIONS["2.0.8"], {"version": "1.2.2"}, "from Keras 1.2.2"),
    (STRIDED, {"backend": "theano"}, 'theano backend, whose padding="same"'),
    (listed(layer("Lambda", "f", **TAKES)), {}, "Lambda layer, which is Python code"),
    (listed(layer("PruneLowMagnitude", "p", **TAKES)), {}, "Prune.*module:function"),
    (functional(function("math.cumsum")), {}, "TFOpLambda.*module:function"),
    (functional(operator("Sub", {"0": 1.0})), {}, "TensorFlowOpLayer"),
    (listed(conv(unheard_of=1, **TAKES), *head()), {}, "unheard_of"),
    (listed(conv(filters=3, **TAKES), *head()), {}, "Keras cannot open"),
    (listed(), {}, "damaged"),
  ],
)
def test_what_is_not_understood_is_refused(config, settings, message, tmp_path):
  with pytest.raises(_errors.InputError, match=message):
    models.load(write(tmp_path, config, **settings))


def test_weights_outside_the_file_are_refused(tmp_path):
  """Writing back would overwrite the other file."""
  path, other = write(tmp_path, GENERATIONS["2.3.1"]), tmp_path / "other"
  BIAS.tofile(other)
  with h5py.File(path, "r+") as file:
    group = file["model_weights/conv/conv"]
    del group["bias:0"]
    group.create_dataset("bias:0", (2,), "f", external=[(other, 0, BIAS.nbytes)])
  with pytest.raises(_errors.InputError, match="external"):
    models.load(path)


@pytest.mark.parametrize(
  ("activation", "refused"), [("relu", False), ("hard_sigmoid", True), ("gone", True)]
)
def test_a_zip_of_keras_2_loads_or_is_sent_back(activation, refused, tmp_path):
  model = small(L.Flatten(), L.Dense(4, "relu"), shape=SHAPE)
  model.save(tmp_path / "new.keras")
  with (
    zipfile.ZipFile(tmp_path / "new.keras") as new,
    zipfile.ZipFile(tmp_path / "old.keras", "w") as old,
  ):
    old.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
    config = new.read("config.json").decode()
    old.writestr("config.json", config.replace('"relu"', f'"{activation}"'))
    old.writestr("model.weights.h5", new.read("model.weights.h5"))
  if refused:
    with pytest.raises(_errors.InputError, match=r'Keras 2.15.0.*save\("model.h5"\)'):
      models.load(tmp_path / "old.keras")
  else:
    assert_close(models.load(tmp_path / "old.keras")(X), model(X))
