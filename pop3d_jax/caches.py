"""Keeps compiled programs between runs."""

import jax

from data_pipeline import files

_MAX_PROGRAM_BYTES = 4 << 30


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless it is already set up."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        (folder := files.cache_folder("programs")).mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # Without a writable home, programs are compiled each time.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MAX_PROGRAM_BYTES)
