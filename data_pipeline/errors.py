"""The error that commands print without a traceback."""


class InputError(ValueError):
    """A file, option or query is wrong. The message names it and, where it can, the cure."""
