"""The `pop3d` command."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from tqdm.contrib.logging import logging_redirect_tqdm

from data_pipeline.errors import InputError
from pop3d_jax.cli import arguments


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parse(sys.argv[1:] if argv is None else argv)
    _quieten_libraries()
    # Importing JAX takes seconds, which --help can skip.
    from pop3d_jax import caches
    from pop3d_jax.cli import commands

    caches.keep_compiled_programs()
    try:
        with _logging_to_terminal():
            commands.COMMANDS[options.command](options)
    except (InputError, OSError) as error:
        print(f"pop3d {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Preparing and training resume when run again.", file=sys.stderr)
        return 130
    return 0


@contextlib.contextmanager
def _logging_to_terminal() -> Iterator[None]:
    """Prints this project's messages once each, above any progress bar."""
    loggers = [logging.getLogger(name) for name in ("pop3d_jax", "data_pipeline")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
    try:
        with logging_redirect_tqdm(loggers):
            yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
            logger.handlers, logger.propagate = [], True


def _quieten_libraries() -> None:
    # transformers would warn that PyTorch is missing, and about token ids that SigLIP never uses.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("absl").setLevel(logging.ERROR)
