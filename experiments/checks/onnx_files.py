"""Other people's ONNX classifiers, scored here and in onnxruntime.

pip install ".[onnx]" onnxruntime
python -m experiments.checks.onnx_files

They are scored on the first 1,000 test images. `resnet_2b.onnx` is also attacked, and
`mnist.onnx` is hardened, written back and scored again.
"""

import json
import pathlib
import tempfile

import numpy as np
import onnxruntime

from experiments import RESULTS
from twinfuzz_jax import attacks, cli, data, evaluation, kernels, models

CIFAR, MNIST = "data/cifar10.npz", "data/mnist"
FILES = {  # Each one's data, mean and standard deviation.
  "mnist.onnx": (MNIST, 0, 1),
  "Convnet_avgpool.onnx": (MNIST, 0, 1),
  "resnet_2b.onnx": (CIFAR, (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
  "cifar_base_kw.onnx": (CIFAR, (0.485, 0.456, 0.406), 0.225),
}


def scores(model: models.Classifier, file: pathlib.Path, test: data.Split, eps: float):
  session = onnxruntime.InferenceSession(file)
  x = ((test.images - model.mean) / model.std).astype("f").transpose(0, 3, 1, 2)
  name = session.get_inputs()[0].name
  theirs = np.array([session.run(None, {name: one[None]})[0].argmax() for one in x])
  ours = evaluation.predict(model, test)
  found = {
    "right": int(np.sum(ours == test.labels)),
    "right_in_onnxruntime": int(np.sum(theirs == test.labels)),
    "predictions_that_differ": int(np.sum(ours != theirs)),
  }
  if eps:
    inputs = (model, test.images, test.labels, kernels.Budget(eps))
    survived = ~attacks.run(attacks.pgd(), *inputs).success & (ours == test.labels)
    found |= {"eps": eps, "right_under_pgd": int(survived.sum())}
  return found


def main() -> None:
  kernels.use_all_cores()
  found, budgets = {}, {"mnist.onnx": 0.1, "resnet_2b.onnx": 2 / 255}
  for name, (dataset, mean, std) in FILES.items():
    model = models.load(file := pathlib.Path("data/models", name), mean=mean, std=std)
    found[name] = scores(
      model, file, data.load(dataset).test[:1000], budgets.get(name, 0)
    )
  with tempfile.TemporaryDirectory() as workdir:
    flags = ["--model=data/models/mnist.onnx", f"--dataset={MNIST}", "--eps=0.1"]
    flags += ["--train_size=10000", "--harden_epochs=4", f"--workdir={workdir}"]
    assert cli.main(["harden", *flags]) == 0
    folder, test = (
      pathlib.Path(workdir, "models/hardened"),
      data.load(MNIST).test[:1000],
    )
    found["mnist.onnx, hardened"] = scores(
      models.load(folder), folder / "model.onnx", test, 0.1
    )
  (RESULTS / "onnx_files.json").write_text(text := json.dumps(found, indent=1) + "\n")
  print(text)


if __name__ == "__main__":
  main()
