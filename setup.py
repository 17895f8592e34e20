"""Builds twinfuzz_jax and, where a C++ compiler exists, its CPU kernel."""

import importlib.util
import pathlib
import re

import setuptools

ROOT = pathlib.Path(__file__).parent
NATIVE = "twinfuzz_jax/kernels/_conv/native"
# The releases that are tested. JAX changes its internals often, and both Flax and this
# package rely on some: Flax 0.12.12 does not import with jax 0.12.2. Before raising a
# bound, run .ci/run and the slow tests, and see _runtime/_jax_internals.py.
JAX = ">=0.10.2,<=0.12.1"
FLAX = ">=0.12.8,<=0.12.12"


def version() -> str:
  source = (ROOT / "twinfuzz_jax/__init__.py").read_text()
  return re.search(r'__version__ = "(.+)"', source)[1]


def cpu_kernel() -> setuptools.Extension:
  jaxlib = pathlib.Path(importlib.util.find_spec("jaxlib").origin).parent
  return setuptools.Extension(
    "twinfuzz_jax.kernels._cpu",
    sources=[f"{NATIVE}/handlers.cc"],
    depends=[f"{NATIVE}/{header.name}" for header in (ROOT / NATIVE).glob("*.h")],
    extra_compile_args=[
      *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"),
      *("-isystem", str(jaxlib / "include")),
    ],
    optional=True,  # Without it the package runs on plain XLA operations.
  )


setuptools.setup(
  name="twinfuzz_jax",
  version=version(),
  description="Fuzz, retrain and honestly score image classifiers, in JAX.",
  long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
  long_description_content_type="text/markdown",
  license_files=["third_party/fashion_mnist/LICENSE"],
  # The kernel is built against jaxlib 0.10.2, which has no wheel for Python 3.15.
  python_requires=">=3.11,<3.15",
  packages=setuptools.find_packages(include=["twinfuzz_jax*"]),
  package_data={"twinfuzz_jax": ["py.typed", "data/*.npz", "report/*.css"]},
  include_package_data=False,
  ext_modules=[cpu_kernel()],
  entry_points={"console_scripts": ["twinfuzz = twinfuzz_jax.cli:main"]},
  install_requires=[
    "absl-py>=2.3.1",
    "chex>=0.1.92",
    "dm-pix>=0.5.0",
    f"flax{FLAX}",
    f"jax{JAX}",
    f"jaxlib{JAX}",
    "numpy>=2.2",
    "optax>=0.2.6",
    "orbax-checkpoint>=0.12.13",
    "pillow>=11",
    "pyarrow>=18",
    "scipy>=1.14",
    "tensorflow-datasets>=4.9.10",
    "tqdm>=4.66",
  ],
  extras_require={
    "cuda": [f"jax[cuda12]{JAX}"],
    "tpu": [f"jax[tpu]{JAX}"],
    "keras": ["keras>=3.16"],
    "torch": ["torch>=2.9"],
    "onnx": ["onnx>=1.21"],
    "hub": ["huggingface_hub>=1.0", "safetensors>=0.5"],
    "tensorboard": ["tensorboard>=2.20"],
    "tfds": ["importlib_resources>=6", "tensorflow"],
    "test": [
      "foolbox>=3.3.4",
      "importlib_resources>=6",
      "pytest>=8",
      "pytest-xdist>=3.5",
      "scikit-image>=0.24",
    ],
    # The implementations that imported models, coverage and rankings are held to.
    "oracles": [
      *("dnn-tip", "onnxruntime", "onnxscript", "timm"),
      *("torch==2.13.0", "torchvision", "transformers"),
    ],
    "docs": ["pdoc>=16"],
    "lint": ["mypy==2.5.0", "ruff==0.17.8"],
    "benchmark": ["torch==2.13.0"],
  },
)
