"""What hardening's default rate costs other people's models, on short schedules.

pip install ".[keras,onnx]"
python -m experiments.benchmarks.short_hardening

There is no validation, so the last weights are scored and never the starting ones. The
scores are clean accuracy on 1,000 test images, and `quick` on 200 of them.
"""

import json

from experiments import RESULTS
from twinfuzz_jax import data, evaluation, kernels, models, repair, training

CIFAR, MNIST = "data/cifar10.npz", "data/mnist"
MODELS = {  # Each one's data, mean, standard deviation and eps.
  "mlperf_resnet_cifar10.h5": (CIFAR, 0, 1 / 255, 2 / 255),
  "cifar_base_kw.onnx": (CIFAR, (0.485, 0.456, 0.406), 0.225, 2 / 255),
  "lenet5_mnist_vulnerable.h5": (MNIST, 0, 1, 0.1),
}
LENGTHS = ((1500, 2), (5000, 3), (19000, 3))  # Images and epochs.


def scores(model: models.Classifier, test: data.Split, ball: kernels.Budget) -> dict:
  found = evaluation.evaluate(
    model, test[:1000], ball, suite=evaluation.quick(), attack_size=200
  )
  return {"clean": found.clean.value, "white_box": found.white_box.value}


def main() -> None:
  kernels.use_all_cores()
  found = {}
  for name, (source, mean, std, eps) in MODELS.items():
    model = models.load(f"data/models/{name}", mean=mean, std=std)
    dataset, ball = data.load(source), kernels.Budget(eps)
    found[name] = {"before": scores(model, dataset.test, ball)}
    for images, epochs in LENGTHS:
      train, recipe = dataset.train[:images], training.Recipe(epochs=epochs)
      made = repair.harden(model, train, train[:0], ball, recipe=recipe).classifier
      found[name][f"{images} x {epochs}"] = scores(made, dataset.test, ball)
    print(name, found[name], flush=True)
  (RESULTS / "short_hardening.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
