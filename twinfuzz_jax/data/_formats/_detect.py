"""Tells from a name, and the file names under it, which reader applies."""

import os
import pathlib

from twinfuzz_jax import _errors
from twinfuzz_jax.data import _found
from twinfuzz_jax.data._folders import _layouts, _scan
from twinfuzz_jax.data._formats import _idx_cifar_svhn, _npz, _parquet, _tfds
from twinfuzz_jax.data._label_tables import _discover, _rows
from twinfuzz_jax.data._pictures import _decode

SAMPLE = "sample"
_SAMPLE_FILE = pathlib.Path(__file__).parents[1] / "fashion_mnist_sample.npz"
_FILES = {".npz": "npz", ".mat": "svhn", ".bin": "cifar", ".parquet": "parquet"}
_PICKLED_CIFAR = ({"data_batch_1"}, {"test_batch"}, {"meta", "train"})
_KINDS = (
  "Name a folder of pictures, IDX files, CIFAR batches or SVHN files, a prepared TFDS "
  "folder, Parquet files with pictures in them, or an .npz file. Unpack archives. Save "
  "other arrays, such as .npy files, with np.savez(PATH, x=images, y=labels)."
)

Name = str | os.PathLike[str]


def _in_folder(folder: pathlib.Path) -> tuple[str, list[pathlib.Path]]:
  if found := _tfds.prepared(folder):
    return "tfds", [found]
  files, folders, _ = _scan.entries(folder)
  if any(name.lower().removesuffix(".gz").endswith("-ubyte") for name in files):
    return "idx", [folder]
  for kind, pattern in (
    ("cifar", _idx_cifar_svhn.CIFAR_FILE),
    ("svhn", _idx_cifar_svhn.SVHN_FILE),
  ):
    if names := list(filter(pattern.fullmatch, files)):
      return kind, [folder / name for name in names]
  if any(names <= set(files) for names in _PICKLED_CIFAR):
    raise _errors.InputError(
      f"{folder} holds the Python version of CIFAR, which is pickled and so never "
      "loaded. Download the binary version, such as cifar-10-binary.tar.gz."
    )
  if not any(name.lower().endswith(_decode.SUFFIXES) for name in files):
    archives = sorted(folder / n for n in files if n.lower().endswith(".npz"))
    if len(archives) == 1 and not folders:
      return "npz", archives
    # Unpacking leaves one outer folder, as in cifar/cifar-10-batches-bin.
    if len(folders) == 1 and not (folder / folders[0]).is_symlink():
      inner = _in_folder(folder / folders[0])
      if inner[0] != "pictures":
        return inner
  return "pictures", [folder]


def _kind(name: Name) -> tuple[str, list[pathlib.Path]]:
  if name == SAMPLE:
    return "npz", [_SAMPLE_FILE]
  path = pathlib.Path(name).expanduser()
  if path.is_dir():
    return _in_folder(path)
  if not path.exists():
    return "name", [path]
  if not path.is_file():  # Opening a pipe would wait for ever.
    raise _errors.InputError(
      f"{path} is a pipe or a device. Save its contents in a file, and name that."
    )
  suffix = path.suffix.lower()
  if suffix in _rows.TABLES and not _rows.picture_columns(path):
    raise _errors.InputError(
      f"{path} is a table. Name the folder of pictures as the data set, and pass "
      f"`labels={str(path)!r}`. If the table holds pixels, save them as an .npz file."
    )
  if suffix not in _FILES:
    is_part = suffix in _decode.SUFFIXES or "-ubyte" in path.name
    remedy = "Name the folder that holds it." if is_part else _KINDS
    raise _errors.InputError(f"{path} is no data set. {remedy}")
  return _FILES[suffix], [path]


def _read_folder(
  root: pathlib.Path, test_domain: str | None, labels: pathlib.Path | str | None
) -> _found.Found:
  tree, others = _scan.scan(root)
  if tree.files or tree.folders:
    return _layouts.read(root, tree, others, test_domain, labels)
  if not (shards := [name for name in others if _rows.picture_columns(root / name)]):
    raise _errors.InputError(f"{root} holds no data set. {_KINDS}")
  if isinstance(labels, pathlib.Path):
    raise _errors.InputError(f"{root} holds no picture files. Leave `labels=` out.")
  return _parquet.read(root, shards, labels != _discover.NONE)


def holds_pictures(name: Name) -> bool:
  """Whether `name` stands for encoded pictures (folders, TFDS) rather than arrays."""
  return _kind(name)[0] in ("pictures", "parquet", "tfds", "name")


def is_picture_folder(name: Name) -> bool:
  return _kind(name)[0] == "pictures"


def read(
  name: Name,
  layout: str,
  test_domain: str | None,
  labels: pathlib.Path | str | None = None,
) -> _found.Found:
  kind, paths = _kind(name)
  match kind:
    case "npz":
      return _npz.read(paths[0], "nhwc" if name == SAMPLE else layout, labels is None)
    case "idx":
      return _idx_cifar_svhn.read_idx(paths[0])
    case "cifar":
      return _idx_cifar_svhn.read_cifar(paths)
    case "svhn":
      return _idx_cifar_svhn.read_svhn(paths)
    case "pictures":
      return _read_folder(paths[0], test_domain, labels)
    case "parquet":
      return _parquet.read(paths[0].parent, [paths[0].name], labels != _discover.NONE)
    case "tfds":
      return _tfds.read(paths[0])
  folder = _tfds.find(name) if isinstance(name, str) else None
  if folder is None:
    raise _errors.InputError(
      f"The data set {paths[0]} does not exist, and TFDS has none of that name. Check "
      "the path or the spelling."
    )
  return _tfds.read(folder)
