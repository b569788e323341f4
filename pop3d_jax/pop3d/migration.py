"""Brings what earlier releases stored about a POP-3D model up to date, without changing it."""

from typing import Any


def description(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """The description of a run.json or model.json of that format version, in the present one."""
    return _from_version_1(stored) if version < 2 else stored


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    recipe = stored["recipe"]
    # Every image was stretched to `image_size`, and `steps` was always given.
    recipe["model"]["keep_aspect"] = recipe["teacher"]["keep_aspect"] = False
    recipe |= {"epochs": None, "min_steps": 1}
    return stored
