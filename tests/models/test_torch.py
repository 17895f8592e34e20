"""Imported PyTorch models, against PyTorch itself."""

import copy
import functools
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from zoo_references import library

from twinfuzz_jax import _errors, data, kernels, models, training
from twinfuzz_jax.models._formats.torch import _torch
from twinfuzz_jax.training import _steps

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SHAPE = (12, 10, 3)


class Wrap(nn.Module):
  def __init__(self, function, *parts):
    super().__init__()
    self.function, self.parts = function, nn.ModuleList(parts)

  def forward(self, x):
    return self.function(x, *self.parts)


def head(channels, classes=4):
  pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
  return nn.Sequential(*pooled)


def residual():
  return nn.Sequential(
    nn.Conv2d(3, 4, 3, 2, 1, bias=False),
    nn.BatchNorm2d(4),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(3, 2, 1),
    Wrap(lambda x, f: f(x).add_(x), nn.Conv2d(4, 4, 3, padding="same", groups=4)),
    nn.Flatten(),
    nn.Linear(36, 5),
    nn.BatchNorm1d(5, momentum=0.3),
    nn.Tanh(),
    nn.Linear(5, 4),
  )


class Attention(nn.Module):
  """Its heads and tokens are as many as the images that it is exported with."""

  def __init__(self):
    super().__init__()
    self.patches = nn.Conv2d(3, 6, (6, 10), (6, 10))
    self.token = nn.Parameter(torch.randn(1, 1, 6))
    self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 4)
    self.attention = nn.MultiheadAttention(6, 3, batch_first=True)

  def forward(self, x):
    x = self.patches(x).flatten(2).transpose(1, 2)
    x = self.norm(torch.cat([self.token.expand(len(x), -1, -1), x], 1))
    return self.head(F.gelu(x + self.attention(x, x, x, need_weights=False)[0])[:, 0])


def seeded(build):
  """A model with no weight left at a value, such as zero, that hides a fault."""
  torch.manual_seed(0)
  model = build()
  for name, tensor in model.state_dict().items():
    if name.endswith(("gamma", "layer_scale", "running_var")):
      tensor.uniform_(0.5, 1.5)
    elif tensor.ndim > 1 and name.endswith("weight"):
      tensor.normal_(0, tensor[0].numel() ** -0.5)
    elif tensor.is_floating_point():
      tensor.add_(0.1 * torch.randn_like(tensor))
  return model.eval()


def images(count=5, shape=SHAPE):
  return np.random.default_rng(0).random((count, *shape), np.float32)


def nchw(x):
  return torch.tensor(x).permute(0, 3, 1, 2).contiguous()


def export(model, folder, batch=2, shape=SHAPE, dynamic=(), decompose=False):
  sizes = (dict.fromkeys(dynamic, torch.export.Dim.AUTO),) if dynamic else None
  example = (nchw(images(batch, shape)),)
  program = torch.export.export(model, example, dynamic_shapes=sizes)
  path = folder / "exported.pt2"
  torch.export.save(program.run_decompositions() if decompose else program, path)
  return path


def assert_close(ours, theirs):
  theirs = theirs.detach().numpy()
  assert np.abs(theirs).max() > 0
  np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


@jax.jit
def derivatives(classifier, x, labels):
  def one(x, label):
    loss = jax.grad(lambda x: kernels.cross_entropy(classifier(x), label))
    return classifier(x), loss(x), jax.grad(kernels.fol, 1)(classifier, x, label)

  return jax.vmap(one)(x, labels)


def assert_same_to_second_order(classifier, model, count=5):
  x, labels = images(count, classifier.input_shape), np.arange(count) % 4
  pixels = torch.tensor(x, dtype=torch.float64, requires_grad=True)
  # PyTorch's own hard sigmoid and fused attention have no second derivative.
  with (
    mock.patch.object(F, "hardsigmoid", lambda x, _: F.relu6(x + 3) / 6),
    nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
  ):
    logits = copy.deepcopy(model).double()(pixels.permute(0, 3, 1, 2).contiguous())
  loss = F.cross_entropy(logits, torch.tensor(labels), reduction="sum")
  (first,) = torch.autograd.grad(loss, pixels, create_graph=True)
  (second,) = torch.autograd.grad(first.flatten(1).norm(dim=1).sum(), pixels)
  ours = derivatives(classifier, x, labels)
  for pair in zip(ours, (logits, first, second), strict=True):
    assert_close(*pair)


def assert_written_back(classifier, model, folder, count=2):
  x = images(count, classifier.input_shape)
  split = data.from_arrays(images(8, classifier.input_shape), np.arange(8) % 4)
  changed = training.train(classifier, split, training.Recipe(epochs=2))
  models.save(changed, folder)
  logits = changed(x)
  assert np.abs(logits - model(nchw(x)).detach().numpy()).max() > 1e-3
  assert_close(logits, torch.export.load(folder / "model.pt2").module()(nchw(x)))
  safetensors = pytest.importorskip("safetensors.torch")
  model.load_state_dict(safetensors.load_file(folder / "state_dict.safetensors"))
  assert_close(logits, model(nchw(x)))
  return changed


def test_a_lenets_blocks_get_the_fused_kernel(tmp_path):
  first = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)
  second = nn.Conv2d(4, 5, 2, bias=False), nn.MaxPool2d(2, 2), nn.ReLU()
  model = seeded(lambda: nn.Sequential(*first, *second, head(5)))
  classifier = models.load(export(model, tmp_path))
  assert str(jax.make_jaxpr(classifier)(images())).count("conv_relu_pool") == 2
  assert_same_to_second_order(classifier, model)


@pytest.mark.parametrize("build", [residual, slow(Attention)])
def test_derivatives_and_write_back(build, tmp_path):
  model = seeded(build)
  classifier = models.load(export(model, tmp_path, batch=3))
  assert (classifier.source_format, classifier.input_shape) == ("torch", SHAPE)
  assert classifier.class_names == ("0", "1", "2", "3")
  assert_same_to_second_order(classifier, model)
  changed = assert_written_back(classifier, model, tmp_path / "model", count=3)
  restored = models.load(tmp_path / "model")
  assert restored.network == classifier.network
  assert hash(restored.network) == hash(classifier.network)
  np.testing.assert_array_equal(restored(images(3)), changed(images(3)))


@pytest.mark.parametrize(
  ("build", "batch", "dynamic", "decompose"),
  [
    (residual, 1, (), True),
    (Attention, 3, (), True),
    slow(Attention, 1, (), False),
    slow(Attention, 2, (0,), True),
    slow(residual, 4, (0,), True),
  ],
)
def test_any_export_takes_any_batch(build, batch, dynamic, decompose, tmp_path):
  model = seeded(build)
  path = export(model, tmp_path, batch, dynamic=dynamic, decompose=decompose)
  classifier = _torch.load(path)
  assert_close(classifier(images(7)), model(nchw(images(7))))
  last = classifier.layers[-1]
  assert last.kind == "dense"
  assert classifier.params[last.weights[0]].shape[last.unit_axis] == 4


def test_the_hint_sets_only_dynamic_sizes(tmp_path):
  def forward(x, conv, linear):
    x = conv(x).view(x.size(0), 4, (x.size(2) - 2) * 8).mean(2)
    return F.log_softmax(linear(x.view(x.size(0) * 2, -1).view(-1, 4, 1).squeeze()), 1)

  model = seeded(lambda: Wrap(forward, nn.Conv2d(3, 4, 3), nn.Linear(4, 4)))
  classifier = _torch.load(export(model, tmp_path, dynamic=(0, 2)), (16, 99, 1))
  x = images(shape=(16, 10, 3))
  assert_close(jax.nn.log_softmax(classifier(x)), model(nchw(x)))


def torchvision_model(kind):
  tv = library("torchvision.models")
  if kind == "resnet":
    model = tv.ResNet(tv.resnet.Bottleneck, [1] * 4, 4, groups=2, width_per_group=4)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(256, 4)
    return model
  if kind == "vgg":
    model = tv.VGG(tv.vgg.make_layers([4, "M", 6, "M"], True), 4, init_weights=False)
    model.classifier[0], model.classifier[3] = nn.Linear(294, 8), nn.Linear(8, 8)
    model.classifier[6] = nn.Linear(8, 4)
    return model
  v3 = tv.mobilenetv3.InvertedResidualConfig(8, 5, 16, 8, True, "HS", 1, 1, 1.0)
  return {
    "densenet": lambda: tv.DenseNet(4, (2, 1), 8, num_classes=4),
    "mobilenet_v2": lambda: tv.MobileNetV2(4, 0.25, [[2, 32, 2, 2]]),
    "mobilenet_v3": lambda: tv.MobileNetV3([v3], 16, 4),
    "efficientnet": lambda: tv.EfficientNet(
      [tv.efficientnet.MBConvConfig(2, 3, 2, 8, 8, 2)], 0.2, num_classes=4
    ),
    "convnext": lambda: tv.ConvNeXt(
      [tv.convnext.CNBlockConfig(8, 12, 1), tv.convnext.CNBlockConfig(12, None, 1)],
      num_classes=4,
    ),
    "vit": lambda: tv.VisionTransformer(32, 8, 1, 2, 8, 16, num_classes=4),
  }[kind]()


@pytest.mark.slow
@pytest.mark.parametrize(
  "kind",
  [
    *("resnet", "vgg", "densenet", "mobilenet_v2", "mobilenet_v3"),
    *("efficientnet", "convnext", "vit"),
  ],
)
def test_torchvision(kind, tmp_path):
  model = seeded(lambda: torchvision_model(kind))
  classifier = _torch.from_module(model, (32, 32, 3))
  assert_same_to_second_order(classifier, model, count=2)
  assert_written_back(classifier, model, tmp_path / "model", count=3)


@pytest.mark.slow
@pytest.mark.parametrize(
  ("name", "settings"),
  [
    ("test_resnet", {}),
    ("test_efficientnet", {"pad_type": "same"}),
    ("convnextv2_atto", {"depths": (1, 0, 0, 0), "dims": (8, 8, 8, 8)}),
    ("vit_tiny_patch16_224", {"img_size": 32, "depth": 1, "embed_dim": 12}),
  ],
)
def test_timm(name, settings, tmp_path):
  model = seeded(lambda: library("timm").create_model(name, num_classes=4, **settings))
  classifier = _torch.load(export(model, tmp_path, shape=(32, 32, 3)))
  x = images(shape=(32, 32, 3))
  assert_close(classifier(x), model(nchw(x)))


def overwrite(x):
  x = x.clone()
  x[:, 1] += 1
  return x


def frozen(x):
  with torch.no_grad():
    return x * torch.tensor(2.0)


OPERATIONS = [
  lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
  lambda x: F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
  lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
  lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
  lambda x: F.avg_pool2d(x, 2, divisor_override=3),
  lambda x: F.adaptive_avg_pool2d(x, (5, 13)),
  lambda x: F.adaptive_max_pool2d(x, (5, 2)),
  lambda x: F.interpolate(x, (7, 15), mode="bilinear"),
  lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
  lambda x: F.interpolate(x, scale_factor=0.75),
  lambda x: F.interpolate(x, (7, 15), mode="bicubic"),
  lambda x: F.interpolate(x, (7, 15), mode="bicubic", align_corners=True),
  lambda x: F.interpolate(x, (5, 13), mode="bicubic", antialias=True),
  lambda x: F.interpolate(x, (5, 4), mode="bilinear", antialias=True),
  lambda x: F.conv2d(F.pad(x, (0, 1, 2, 0)), torch.arange(12.0).view(1, 3, 2, 2)),
  lambda x: F.conv2d(F.pad(x, (0, 1, 2, 0), value=1), torch.ones(1, 3, 2, 2)),
  lambda x: F.conv1d(x.flatten(2), torch.arange(18.0).view(2, 3, 3), None, 2, 1),
  lambda x: F.adaptive_avg_pool1d(x[:, 0], 4) + F.max_pool1d(x[:, 1], 3, 2),
  lambda x: F.instance_norm(x) + F.rms_norm(x, x.shape[3:]),
  lambda x: torch.einsum("nchw,nchv->nwv", x, x.tanh()),
  lambda x: F.pad(x[:, :, ::2, 1:-2], (1, -1, 0, 2, 1, 1), value=0.5),
  lambda x: F.pad(x, (1, 2, 2, 0), "reflect") + F.pad(x, (3, 0, 1, 1), "replicate"),
  lambda x: F.group_norm(torch.cat([x, x[:, :1] ** 2], 1), 2),
  lambda x: F.layer_norm(x, x.shape[2:]) + F.normalize(x) + x.softmax(1),
  lambda x: F.hardswish(x) + F.hardsigmoid(x) + F.relu6(x) + F.hardtanh(x),
  lambda x: F.elu(x) + F.selu(x) + F.mish(x) + F.leaky_relu(x) + F.softplus(x, 2),
  lambda x: F.gelu(x, approximate="tanh") + F.prelu(x, torch.tensor([0.1, 0.2, 0.3])),
  lambda x: x.std((2, 3)) + x.amax((-1, -2)) + x.max(2).values.sum(-1),
  lambda x: torch.where(x > 0, 1 - x, x.abs().sqrt()).clamp(float("-inf"), 1),
  lambda x: torch.stack(x.chunk(2, 3), 1).flip(2).roll(1, -1),
  lambda x: x.view(-1, 3, 2, 6, 10).transpose(1, 2).flatten(0, 1).reshape(x.shape),
  lambda x: F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=True),
  frozen,
]


def test_operators(tmp_path):
  def forward(x):
    return torch.cat([f(x * 14 - 7).flatten(1) for f in OPERATIONS], 1)

  ours = _torch.load(export(Wrap(forward), tmp_path))(images())
  theirs = [f(nchw(images()) * 14 - 7).flatten(1) for f in OPERATIONS]
  ends = np.cumsum([each.shape[1] for each in theirs])
  for pair in zip(np.split(np.asarray(ours), ends[:-1], 1), theirs, strict=True):
    assert_close(*pair)


def test_a_write_through_a_view_is_never_lost(tmp_path):
  model = seeded(lambda: nn.Sequential(Wrap(overwrite), head(3)))
  with pytest.raises(_errors.InputError, match=r"in place.*run_decompositions"):
    _torch.load(export(model, tmp_path))
  classifier = _torch.load(export(model, tmp_path, decompose=True))
  assert_close(classifier(images()), model(nchw(images())))


@pytest.mark.parametrize(
  "last", [nn.Softmax(1), nn.LogSoftmax(-1), Wrap(lambda x: x.softmax(1).log())]
)
def test_a_final_softmax_is_stripped(last, tmp_path):
  model = seeded(lambda: head(3))
  classifier = _torch.load(export(nn.Sequential(model, last), tmp_path))
  assert_close(classifier(images()), model(nchw(images())))


def test_one_sigmoid_output_is_two_classes(tmp_path):
  model = seeded(lambda: nn.Sequential(head(3, classes=1), nn.Sigmoid()))
  classifier = _torch.load(export(model, tmp_path))
  assert classifier.class_names == ("0", "1")
  assert_close(jax.nn.softmax(classifier(images()))[:, 1:], model(nchw(images())))


def test_training_mode_matches_and_layers_are_channels_last():
  model, x = seeded(residual).train(), images(6)
  model[7].eval()
  classifier = _torch.from_module(model, SHAPE)
  assert (model.training, model[1].training, model[7].training) == (True, True, False)

  kinds = "conv norm activation pool conv merge dense norm activation dense"
  assert [layer.kind for layer in classifier.layers] == kinds.split()
  assert classifier.layers[0] == models.Layer("0", "conv", (6, 5, 4), ("0.weight",))
  hidden = jax.jit(lambda c: c.apply(x).activations)(classifier)
  assert {k: a.shape[1:] for k, a in hidden.items()} == {
    layer.name: layer.shape for layer in classifier.layers
  }
  assert_close(hidden["1"], model.eval()[:2](nchw(x)).permute(0, 2, 3, 1))

  def loss(params):
    outputs = classifier.replace(params=params).apply(x, key=jax.random.key(0))
    return jnp.sin(outputs.logits).sum(), outputs

  gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(classifier.params)
  logits = model.train()(nchw(x))
  logits.sin().sum().backward()
  assert_close(outputs.logits, logits)
  assert_close(gradients["0.weight"], model[0].weight.grad.permute(2, 3, 1, 0))
  assert len(outputs.state) == 4
  for name, statistic in outputs.state.items():
    assert_close(statistic, model.get_buffer(name))


@pytest.mark.parametrize("dropout", [nn.Dropout, nn.Dropout2d])
def test_dropout_acts_only_in_training(dropout):
  model = nn.Sequential(dropout(0.25), nn.Flatten())
  classifier, x = _torch.from_module(model, (2, 2, 50)), np.ones((40, 2, 2, 50), "f")
  np.testing.assert_array_equal(classifier(x), 1)
  run = jax.jit(lambda key: classifier.apply(x, key=key).logits)
  y = np.asarray(run(jax.random.key(0))).reshape(40, 50, 4)
  np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
  assert abs((y == 0).mean() - 0.25) < 0.04
  assert (y[0] != y[1]).any()
  assert (y == y[..., :1]).all() == (dropout is nn.Dropout2d)


def test_tied_and_channels_last_weights_are_written_back(tmp_path):
  model = seeded(lambda: nn.Sequential(*(nn.Conv2d(3, 3, 3) for _ in "ab"), head(3)))
  model.to(memory_format=torch.channels_last)[1].weight = model[0].weight
  classifier = _torch.load(export(model, tmp_path))
  assert len(classifier.params) == 5
  assert_close(classifier(images()), model(nchw(images())))
  assert_written_back(classifier, model, tmp_path / "model")


def test_half_precision_runs_as_float32_and_returns_as_it_came(tmp_path):
  model = seeded(lambda: head(3)).bfloat16()
  classifier = _torch.from_module(model, SHAPE)
  models.save(classifier, tmp_path / "model")
  written = torch.export.load(tmp_path / "model/model.pt2").state_dict["2.weight"]
  assert written.dtype == torch.bfloat16
  assert torch.equal(written, model[2].weight)
  assert_close(classifier(images()), model.float()(nchw(images())))


@pytest.mark.parametrize(
  ("model", "message"),
  [
    (Wrap(lambda x: x.cumsum(1).lgamma().mean((2, 3))), "supported: cumsum, lgamma"),
    (nn.Sequential(nn.BatchNorm2d(3), head(3)), r"(?s)training mode.*model\.eval"),
    (nn.Sequential(nn.Dropout(), head(3)), "training mode"),
    (Wrap(lambda x: (x - x.mean()).flatten(1)), "mixes a batch's images"),
    (nn.BatchNorm2d(3, track_running_stats=False), "running statistics"),
    (Wrap(lambda x: (x.flatten(1), x.mean((2, 3)))), "returns 2"),
    (nn.Conv2d(3, 4, 3), "not a score for each class"),
  ],
)
def test_other_programs_are_refused(model, message, tmp_path):
  with pytest.raises(_errors.InputError, match=message):
    _torch.load(export(model, tmp_path))


def test_a_module_that_cannot_be_traced_is_left_as_it_was():
  model = residual()
  with pytest.raises(_errors.InputError, match=r"cannot trace.*\(12, 10, 1\)"):
    _torch.from_module(model, (12, 10, 1))
  assert all(part.training for part in model.modules())


@pytest.mark.slow
def test_a_file_is_read_and_written_without_torch(tmp_path):
  code = (
    "import sys; sys.modules['torch'] = sys.modules['safetensors'] = None\n"
    "from twinfuzz_jax import models\n"
    "models.save(models.load(sys.argv[1]), sys.argv[2])"
  )
  path, folder = export(head(3), tmp_path), tmp_path / "model"
  subprocess.run([sys.executable, "-c", code, path, folder], check=True)
  assert (folder / "state_dict.safetensors").exists()


@pytest.mark.cpu_only
def test_with_batch_norm_each_device_convolves_only_its_own_images(tmp_path):
  layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.ReLU()]
  layers += [nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
  model = seeded(lambda: nn.Sequential(*layers))
  state = _steps.initial_state(models.load(export(model, tmp_path)))
  x, labels = images(16), np.arange(16) % 4
  batch = _steps.Batch(x[:, None], labels, np.full(16, 1 / 16, np.float32))
  inputs = (state, batch, 0.1, jax.random.key(0))
  step = jax.jit(_steps.update, static_argnums=4).lower(*inputs, 16).compile()
  assert "all-reduce" in step.as_text() and "all-gather" not in step.as_text()
  loss = F.cross_entropy(model.train()(nchw(x)), torch.tensor(labels))
  (gradient,) = torch.autograd.grad(loss, model[0].weight)
  # After one step, Adam's first moment is a tenth of the gradient.
  moment = step(*inputs)[0].optimizer.mu["0.weight"]
  assert_close(10 * moment, gradient.permute(2, 3, 1, 0))
