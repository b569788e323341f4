"""Finds pretrained checkpoints, and pours their tensors into Flax parameters."""

import dataclasses
import functools
import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub
import numpy as np
import safetensors
from flax import traverse_util

from data_pipeline.errors import InputError
from pop3d_jax.backbones import torch_file

Params: TypeAlias = dict[str, Any]
# Regular-expression substitutions, applied in order to a dotted Flax path to give a tensor's key.
Renames: TypeAlias = Sequence[tuple[str, str]]

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_LEAF_RENAMES: Renames = ((r"\.(kernel|scale|embedding)$", ".weight"),)
_UNREADABLE = (
    OSError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Weights in PyTorch's layout, with the configuration files beside them."""

    name: str
    folder: Path
    weight_files: tuple[Path, ...]

    @classmethod
    def find(cls, name: str) -> "Checkpoint":
        """Opens a weight file, a folder or a Hugging Face model, which is downloaded once."""
        if not name:
            raise InputError("The name of a checkpoint is empty.")
        if Path(name).is_file():
            return cls(name, Path(name).parent, (Path(name),))
        if Path(name).suffix in (".pth", ".pt", ".bin", ".safetensors"):
            raise InputError(f"The weight file {name} does not exist.")
        for pattern in _WEIGHT_PATTERNS:
            folder = Path(name) if Path(name).is_dir() else _download(name, pattern)
            if files := sorted(folder.glob(pattern)):
                return cls(name, folder, tuple(files))
        raise InputError(f"{name} holds neither model.safetensors nor pytorch_model.bin.")

    @functools.cached_property
    def config(self) -> Any:
        """The transformers configuration, with its defaults filled in."""
        import transformers  # Takes seconds, and predicting occupancy does not need it.

        try:
            return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read config.json of {self.name}: {error}") from error

    def pixel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The RGB mean and deviation that the model expects, on a scale of 0 to 255."""
        try:
            settings = json.loads((self.folder / "preprocessor_config.json").read_bytes())
            mean, std = 255 * np.array([settings["image_mean"], settings["image_std"]], np.float32)
        except (OSError, KeyError, ValueError) as error:
            raise InputError(
                f"Cannot read preprocessor_config.json of {self.name}: {error}"
            ) from error
        return mean, std

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of the weights. It tells apart two checkpoints that share a name."""
        checksum = 0
        for path in self.weight_files:
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    checksum = zlib.crc32(block, checksum)
        return f"{checksum:08x}"

    def tensors(self, wanted: Callable[[str], bool] = bool) -> dict[str, np.ndarray]:
        tensors: dict[str, np.ndarray] = {}
        for path in self.weight_files:
            try:
                if path.suffix == ".safetensors":
                    with safetensors.safe_open(path, "numpy") as file:
                        tensors |= {
                            key: file.get_tensor(key) for key in filter(wanted, file.keys())
                        }
                else:
                    tensors |= {k: v for k, v in torch_file.read_tensors(path).items() if wanted(k)}
            except _UNREADABLE as error:
                raise InputError(f"Cannot read the weights in {path}: {error}") from error
        return tensors


def _download(name: str, weight_pattern: str) -> Path:
    patterns = ["*.json", "*.model", "*.txt", weight_pattern]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(
            f"'{name}' is no file or folder, and could not be downloaded from Hugging Face: "
            f"{str(error).splitlines()[0]}"
        ) from error


def fill(
    template: Params,
    tensors: Mapping[str, np.ndarray],
    renames: Renames,
    *,
    source: str,
    optional: str | None = None,
) -> Params:
    """Parameters shaped like `template`, with the values of `tensors`.

    A missing or misshapen tensor is an error, except that a missing one whose key matches
    `optional` is filled with zeros.
    """
    filled, faults = {}, []
    for path, leaf in traverse_util.flatten_dict(template, sep=".").items():
        key = path
        for pattern, replacement in (*_LEAF_RENAMES, *renames):
            key = re.sub(pattern, replacement, key)
        if key not in tensors:
            filled[path] = np.zeros(leaf.shape, np.float32)
            if not (optional and re.search(optional, key)):
                faults.append(f"{key} is missing")
            continue
        tensor = tensors[key]
        if path.endswith("kernel") and tensor.ndim >= 2:  # From [out, in, ...] to [..., in, out].
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        if tensor.shape != leaf.shape:
            faults.append(f"{key} gives shape {tensor.shape} where {leaf.shape} is needed")
        filled[path] = np.ascontiguousarray(tensor, np.float32)
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise InputError(f"{source} does not fit the network: {'; '.join(faults[:5])}{more}.")
    return traverse_util.unflatten_dict(filled, sep=".")
