"""From plain words to the relevance of language features."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import scipy.special
from jaxtyping import Float, Int
from tqdm import tqdm

from data_pipeline.errors import InputError

PHRASE_SEPARATOR = "|"
MAX_CHARACTERS, MAX_QUERIES = 1000, 256


@dataclasses.dataclass(frozen=True)
class QuerySpec:
    """Attributes:
    templates: Sentences with `{}` where the phrase goes. Their embeddings are averaged.
    background: The words that every query competes with.
    temperature: The factor on cosines, before the softmax over a query and the background.
    score: That softmax, or the paper's plain dot product of feature and embedding.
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
    score: Literal["background", "dot"] = "background"

    def __post_init__(self) -> None:
        if not self.templates or any("{}" not in template for template in self.templates):
            raise InputError(f"Each query template needs a {{}}; got {self.templates}.")
        if not self.background:
            raise InputError("Queries need at least one background word to compete with.")


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def phrases(query: str) -> list[str]:
    """The alternatives in a query: "Car | parked  van" has "car" and "parked van"."""
    if len(query) > MAX_CHARACTERS:
        raise InputError(
            f"The query {query[:40]!r}... has over {MAX_CHARACTERS} characters. Shorten it."
        )
    found = [_plain(phrase) for phrase in query.split(PHRASE_SEPARATOR)]
    if not all(found):
        raise InputError(
            f"The query {query!r} is empty, or has an empty phrase. Say what to look for."
        )
    return found


def check(queries: Sequence[str]) -> None:
    """Refuses what it can without a text model."""
    if len(queries) > MAX_QUERIES:
        raise InputError(
            f"Got {len(queries)} queries or classes. Ask at most {MAX_QUERIES} at once."
        )
    for query in queries:
        phrases(query)


class QueryScorer:
    """Scores features against queries. Each phrase is embedded once and remembered."""

    def __init__(
        self, encode: Callable[[Sequence[str]], Float[np.ndarray, "texts d"]], spec: QuerySpec
    ) -> None:
        self.spec = spec
        self._encode = encode
        self._embeddings: dict[tuple[str, tuple[str, ...]], np.ndarray] = {}

    def embed(
        self, words: Sequence[str], templates: Sequence[str] = ()
    ) -> Float[np.ndarray, "words d"]:
        """Unit vectors, each a mean over `templates`, which default to the spec's."""
        keys = [(_plain(word), tuple(templates or self.spec.templates)) for word in words]
        new = [key for key in dict.fromkeys(keys) if key not in self._embeddings]
        for word, own in tqdm(new, desc="embedding", unit="phrase", leave=False, delay=5):
            mean = self._encode([template.replace("{}", word) for template in own]).mean(axis=0)
            self._embeddings[word, own] = (mean / np.linalg.norm(mean)).astype(np.float32)
        return np.array([self._embeddings[key] for key in keys])

    def learn(self, queries: Sequence[str]) -> None:
        """Embeds now whatever these queries will need."""
        background = self.spec.background if self.spec.score == "background" else ()
        self.embed([*background, *(phrase for query in queries for phrase in phrases(query))])

    def over(self, features: Float[np.ndarray, "points d"]) -> "Answers":
        lengths = np.sqrt(np.einsum("pd,pd->p", features, features))
        return Answers(self, lambda vectors: vectors @ features.T, lengths)


class Answers:
    """Questions about fixed features. After the first, each costs one pass over them.

    It knows them only by their `lengths` and their `products` with given vectors.
    """

    def __init__(
        self,
        scorer: QueryScorer,
        products: Callable[[Float[np.ndarray, "words d"]], Float[np.ndarray, "words points"]],
        lengths: Float[np.ndarray, "points"],
    ) -> None:
        self._scorer, self._multiply, self._lengths = scorer, products, lengths
        self._words = [_plain(word) for word in scorer.spec.background]

    def relevance(self, queries: Sequence[str]) -> Float[np.ndarray, "points queries"]:
        """`probability` or the dot product, as the spec says. A query never affects another."""
        if self._scorer.spec.score == "background":
            return self.probability(queries)
        return np.stack([self._products(phrases(query)).max(axis=0) for query in queries], axis=1)

    def probability(self, queries: Sequence[str]) -> Float[np.ndarray, "points queries"]:
        """That a feature means the query's best phrase rather than any background word.

        A feature of zeros stands for none, and scores 0.
        """
        scores = np.empty((len(self._lengths), len(queries)), np.float32)
        for column, own in enumerate(map(phrases, queries)):
            # A query for "road" must not compete with itself.
            rivals = self._background[[word not in own for word in self._words]]
            margin = self._logits(own).max(axis=0) - _log_sum_exp(rivals)
            scores[:, column] = scipy.special.expit(margin) * (self._lengths > 0)
        return scores

    def classify(self, classes: Sequence[str]) -> Int[np.ndarray, "points"]:
        """For each feature, the index of the class that has the closest phrase."""
        return np.argmax([self._products(phrases(name)).max(axis=0) for name in classes], axis=0)

    @functools.cached_property
    def _background(self) -> Float[np.ndarray, "words points"]:
        return self._logits(self._words)

    def _products(self, words: Sequence[str]) -> Float[np.ndarray, "words points"]:
        return self._multiply(self._scorer.embed(words))

    def _logits(self, words: Sequence[str]) -> Float[np.ndarray, "words points"]:
        cosines = self._products(words) / np.maximum(self._lengths, 1e-12)
        return self._scorer.spec.temperature * cosines


def _log_sum_exp(logits: Float[np.ndarray, "words points"]) -> Float[np.ndarray, "points"]:
    """Several times faster than SciPy's, which also allows weights and signs."""
    peak = logits.max(axis=0, initial=-1e30)
    return peak + np.log(np.maximum(np.exp(logits - peak).sum(axis=0), 1))
