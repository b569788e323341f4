"""Zero-shot classification: a feature takes the class of the closest phrase."""

import dataclasses
import logging
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeAlias

import numpy as np
import pydantic
from jaxtyping import Float, Int
from pydantic import Field

from data_pipeline import classes
from data_pipeline.errors import InputError
from pop3d_jax.backbones import pretrained, torch_file
from pop3d_jax.pop3d.closed_set import ClassScorer
from pop3d_jax.pop3d.prediction import Predictor

log = logging.getLogger(__name__)

# From language features to class numbers.
Classifier: TypeAlias = Callable[[Float[np.ndarray, "points d"]], Int[np.ndarray, "points"]]

_BUILT_IN = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


class Prompts(pydantic.BaseModel, extra="forbid"):
    """A prompt file. Without templates, the model's own are used."""

    templates: tuple[Annotated[str, Field(pattern=r"\{\}")], ...] = ()
    classes: dict[str, Annotated[list[Annotated[str, Field(pattern=r"\S")]], Field(min_length=1)]]


@dataclasses.dataclass(frozen=True)
class Closest:
    """A classifier. A feature of zeros stands for none, and is called free."""

    embeddings: Float[np.ndarray, "phrases d"]
    numbers: Int[np.ndarray, "phrases"]

    def __call__(self, features: Float[np.ndarray, "points d"], /) -> Int[np.ndarray, "points"]:
        if features.shape[1] != self.embeddings.shape[1]:
            raise InputError("These text embeddings are not those of the model's teacher.")
        best = self.numbers[np.argmax(features @ self.embeddings.T, axis=1)]
        return np.where(features.any(axis=1), best, classes.FREE)


def classifier(model: Predictor, prompts: str | Path) -> Classifier:
    """`prompts` is "paper", "plain", a TOML file like theirs, or the authors' embeddings."""
    if Path(prompts).suffix == ".pth":
        return read_embeddings(Path(prompts))
    content = read(prompts)
    if isinstance(model.scorer, ClassScorer):
        return Closest(np.eye(len(classes.NAMED)), np.array(classes.NAMED))
    log.info("Class prompts: %s", _BUILT_IN.get(str(prompts), prompts))
    numbered = [(classes.NAMES.index(n), p) for n, own in content.classes.items() for p in own]
    numbers, words = zip(*numbered, strict=True)
    return Closest(model.scorer.embed(words, content.templates), np.array(numbers))


def read(prompts: str | Path) -> Prompts:
    path = _BUILT_IN.get(str(prompts), Path(prompts))
    try:
        content = Prompts.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except pydantic.ValidationError as error:
        raise InputError.of(f"{path} is no prompt file.", error) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} as UTF-8 TOML: {error}. The built-in prompts are: "
            f"{', '.join(sorted(_BUILT_IN))}."
        ) from error
    known = classes.NAMES[: classes.FREE]
    if not content.classes or set(content.classes) - set(known):
        raise InputError(f"Each class in {path} must be one of: {', '.join(known)}.")
    return content


def read_embeddings(path: Path) -> Closest:
    """The authors' zeroshot_weights.pth: embeddings, and the lidarseg index of each."""
    with pretrained.reading(path):
        content = torch_file.read(path)
        if not (isinstance(content, list) and len(content) == 2):
            raise ValueError("it must hold a matrix of embeddings and a list of class indices")
        matrix, indices = np.asarray(content[0], np.float32), np.asarray(content[1]).ravel()
        matrix = matrix if len(matrix) == len(indices) else matrix.T
        if matrix.ndim != 2 or len(matrix) != len(indices):
            raise ValueError(f"{len(indices)} class indices do not fit a matrix of {matrix.shape}")
    numbers = classes.of_categories(indices, path)
    return Closest(matrix[numbers != classes.OTHERS], numbers[numbers != classes.OTHERS])
