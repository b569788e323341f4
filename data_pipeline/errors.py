"""The error that commands print without a traceback."""

import pydantic


class InputError(ValueError):
    """A file, option or query is wrong. The message names it and, where it can, the cure."""

    @classmethod
    def of(cls, opening: str, error: pydantic.ValidationError) -> "InputError":
        """Names every key that does not fit."""
        faults = [
            (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, "))
            for fault in error.errors()
        ]
        return cls(f"{opening} {'; '.join(': '.join(filter(None, fault)) for fault in faults)}")
