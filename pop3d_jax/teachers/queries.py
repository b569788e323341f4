"""From plain words to the relevance of language features."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.special
from jaxtyping import Float, Int

from data_pipeline.errors import InputError

PHRASE_SEPARATOR = "|"


@dataclasses.dataclass(frozen=True)
class QuerySpec:
    """Attributes:
    templates: Sentences with `{}` where the phrase goes. Their embeddings are averaged.
    background: The words that every query competes with.
    temperature: The factor on cosines, before the softmax over a query and the background.
    """

    templates: tuple[str, ...] = (
        "a photo of a {}.",
        "a photo of the {}.",
        "there is a {} in the scene.",
        "a {} on the street.",
    )
    background: tuple[str, ...] = (
        "road",
        "sidewalk",
        "grass",
        "tree",
        "building",
        "sky",
        "fence",
        "wall",
        "pole",
    )
    temperature: float = 100.0

    def __post_init__(self) -> None:
        if not self.templates or any("{}" not in template for template in self.templates):
            raise InputError(f"Each query template needs a {{}}; got {self.templates}.")
        if not self.background:
            raise InputError("Queries need at least one background word to compete with.")


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def phrases(query: str) -> list[str]:
    """The alternatives in a query: "Car | parked  van" has "car" and "parked van"."""
    found = [_plain(phrase) for phrase in query.split(PHRASE_SEPARATOR)]
    if not all(found):
        raise InputError(f"The query {query!r} is empty, or has an empty phrase.")
    return found


class QueryScorer:
    """Scores features against queries. Each phrase is embedded once and remembered."""

    def __init__(
        self, encode: Callable[[Sequence[str]], Float[np.ndarray, "texts d"]], spec: QuerySpec
    ) -> None:
        self.spec = spec
        self._encode = encode
        self._embedding = functools.cache(self._embed)

    def relevance(
        self, features: Float[np.ndarray, "points d"], queries: Sequence[str]
    ) -> Float[np.ndarray, "points queries"]:
        """The probability that a feature means the query rather than any background word.

        A query counts with its best phrase, and never depends on the other queries. A feature
        of zeros stands for none, and scores 0.
        """
        words = [_plain(word) for word in self.spec.background]
        background = self._logits(features, words)
        scores = np.empty((len(features), len(queries)), np.float32)
        for column, query in enumerate(queries):
            own = phrases(query)
            # A query for "road" must not compete with itself.
            rivals = background[:, [word not in own for word in words]]
            margin = self._logits(features, own).max(axis=1) - np.logaddexp.reduce(rivals, axis=1)
            scores[:, column] = scipy.special.expit(margin)
        return scores * features.any(axis=1, keepdims=True)

    def classify(
        self, features: Float[np.ndarray, "points d"], classes: Sequence[str]
    ) -> Int[np.ndarray, "points"]:
        """For each feature, the index of the class that has the closest phrase."""
        best = [self._logits(features, phrases(name)).max(axis=1) for name in classes]
        return np.argmax(best, axis=0)

    def _logits(
        self, features: Float[np.ndarray, "points d"], words: Sequence[str]
    ) -> Float[np.ndarray, "points words"]:
        embeddings = np.array([self._embedding(word) for word in words], np.float32)
        lengths = np.sqrt(np.einsum("pd,pd->p", features, features))[:, None]
        products = features @ embeddings.reshape(len(words), features.shape[1]).T
        return self.spec.temperature * products / np.maximum(lengths, 1e-12)

    def _embed(self, phrase: str) -> Float[np.ndarray, "d"]:
        sentences = [template.replace("{}", phrase) for template in self.spec.templates]
        mean = self._encode(sentences).mean(axis=0)
        return mean / np.linalg.norm(mean)
