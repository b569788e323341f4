"""The JSON file that says what a run folder or an exported model is."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from flax import traverse_util

from data_pipeline import files
from pop3d_jax import presets
from pop3d_jax.pop3d.recipe import Recipe

FORMAT_VERSION = 1
RUN_FILE, MODEL_FILE = "run.json", "model.json"

# These may change when a run resumes. Checkpoints are compared by content, not by name.
_FREE_KEYS = (
    "recipe.steps",
    "recipe.log_every",
    "recipe.validate_every",
    "recipe.checkpoint_every",
    "recipe.data.prepared",
    "recipe.data.written_features",
    "recipe.data.train_split",
    "recipe.data.val_split",
    "recipe.data.validation_frames",
    "recipe.mesh.",
    "recipe.model.rematerialise",
    "recipe.queries.",
    "recipe.teacher.name",
    "recipe.teacher.smoother",
    "recipe.teacher.maskclip_plus",
)


@dataclasses.dataclass(frozen=True)
class Description:
    """Attributes:
    teacher: The identity of the teacher whose space the language head learned.
    features: The width of that space.
    training_frames: A fingerprint of the training frames.
    init_from: The fingerprint of the model that was fine-tuned, or "scratch".
    """

    recipe: Recipe
    teacher: dict[str, Any]
    features: int
    training_frames: str
    init_from: str = "scratch"

    @classmethod
    def read(cls, path: Path) -> "Description":
        content = files.read_versioned_json(path, FORMAT_VERSION)
        return presets.parse(cls, content["description"])

    def write(self, path: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "method": "pop3d"}
        files.write_json(path, header | {"description": dataclasses.asdict(self)})

    def conflicts(self, stored: "Description") -> list[str]:
        """The differences that forbid continuing the `stored` run."""
        return differences(stored, self, free=_FREE_KEYS)


def differences(before: Any, now: Any, free: tuple[str, ...] = ()) -> list[str]:
    """Where two dataclasses differ, outside the dotted keys that start with any of `free`."""
    old, new = (
        traverse_util.flatten_dict(json.loads(json.dumps(dataclasses.asdict(each))), sep=".")
        for each in (before, now)
    )
    return [
        f"{key.removeprefix('recipe.')} was {old.get(key)} and is now {new.get(key)}"
        for key in sorted(old | new)
        if old.get(key) != new.get(key) and not key.startswith(free)
    ]
