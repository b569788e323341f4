"""Everything that a GitNet preset decides, typed and checked."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from data_pipeline.errors import InputError
from pop3d_jax import presets
from pop3d_jax.gitnet.network import ModelSpec
from pop3d_jax.training.trainer import TrainingSpec


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """Attributes:
    train_split: The split to train on.
    val_split: The split to validate on.
    validation_frames: How many validation frames the periodic validation scores.
    prepared: The folder for prepared data, which runs may share; "" means RUN/prepared.
    labels: A folder of PON's label PNGs; or "" to draw labels from maps and boxes.
    cache_backbone: Whether to run a frozen backbone once, during preparation.
    """

    train_split: str
    val_split: str
    validation_frames: PositiveInt
    prepared: str
    labels: str
    cache_backbone: bool


@dataclasses.dataclass(frozen=True)
class Recipe(TrainingSpec):
    """Attributes:
    group_size: The images that one Dice loss sums over. `batch_size` counts such groups.
    flip: Whether to mirror half of the images.
    """

    group_size: PositiveInt
    flip: bool
    data: DataSpec
    model: ModelSpec

    def __post_init__(self) -> None:
        if self.data.cache_backbone and not self.model.backbone.frozen:
            raise InputError("data.cache_backbone needs model.backbone.frozen.")


def load_recipe(preset: str | Path, overrides: dict[str, Any] | None = None) -> Recipe:
    """A preset by name or file, with dotted overrides such as `{"steps": 100}`."""
    return presets.recipe(Recipe, "gitnet", preset, overrides)
