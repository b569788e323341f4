"""Where built kernels and compiled programs are kept. All of it can be deleted at any time."""

import os
from pathlib import Path

import jax

_MAX_PROGRAM_BYTES = 4 << 30


def folder(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("POP3D_CACHE") or Path(home, "pop3d")) / name


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless it is already set up."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder("programs").mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # Without a writable home, programs are compiled each time.
    jax.config.update("jax_compilation_cache_dir", str(folder("programs")))
    jax.config.update("jax_compilation_cache_max_size", _MAX_PROGRAM_BYTES)
