"""Writes files whole or not at all, and reads them with errors that name them."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import InputError


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or folder, and moves it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=path.parent)).absolute()
    try:
        yield scratch / path.name
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch)


def write_json(path: Path, content: Any) -> None:
    with atomically(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n")


def read_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Reads a stored description, and refuses one in a format that this release does not know."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if (found := content.get("format_version")) != version:
        raise InputError(
            f"{path} has format version {found}, and this release reads {version}. "
            "Upgrade pop3d-jax."
        )
    return content
