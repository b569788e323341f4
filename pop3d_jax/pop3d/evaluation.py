"""Scores a model on occupancy and on text retrieval. docs/evaluation.md defines both."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from data_pipeline import files, geometry, retrieval
from data_pipeline.dataset import Split
from data_pipeline.errors import InputError
from data_pipeline.targets import occupancy
from pop3d_jax.metrics import overlap, ranking
from pop3d_jax.pop3d.prediction import Prediction, Predictor

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PROTOCOL = "raycast"


@dataclasses.dataclass(frozen=True)
class Scores:
    """`metrics` and `retrieval_ap_visible`, the mean AP of each query text, are in percent."""

    metrics: dict[str, float]
    protocol: str
    split: str
    frames: int
    frames_left_out: int
    classes: list[str]
    queries: int
    queries_left_out: int
    retrieval_ap_visible: dict[str, float]

    def save(self, path: str | Path) -> None:
        files.write_json(Path(path), {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    def __str__(self) -> str:
        rows = self.metrics | {f"  {text}": ap for text, ap in self.retrieval_ap_visible.items()}
        width = max(map(len, rows), default=0)
        heading = f"Split '{self.split}': {self.frames} frames, {self.queries} queries."
        return "\n".join([heading, *(f"{k:{width}}  {v:5.1f}" for k, v in rows.items())])


class _Answer(NamedTuple):
    text: str
    ap: float
    chance_visible: float
    ap_visible: float


def evaluate(model: Predictor, split: Split, queries: Sequence[retrieval.Query] = ()) -> Scores:
    """Scores occupancy on all frames of `split`, and those of `queries` that ask about them.

    A predictor that is given the LiDAR sweep gets no occupancy score.
    """
    by_frame = collections.defaultdict(list)
    for query in queries:
        by_frame[query.frame_id].append(query)
    if queries and not any(frame.id in by_frame for frame in split):
        raise InputError(f"No retrieval query asks about a frame of the split '{split.name}'.")
    if model.needs_lidar and not queries:
        raise InputError("A teacher is scored on retrieval alone. Give a list with --retrieval.")

    counts = np.zeros((2, 2), np.int64)
    answers: list[_Answer] = []
    for frame in tqdm(split, desc="evaluating", unit="frame", leave=False):
        prediction = model.predict(frame)
        if not model.needs_lidar:
            counts += occupancy_confusion(prediction)
        if frame.id in by_frame:
            answers += _answer(prediction, by_frame[frame.id])

    metrics = {"occupancy_iou": overlap.iou(counts)[1]} if counts[1].any() else {}
    if answers:
        means = np.mean([answer[1:] for answer in answers], axis=0)
        names = "retrieval_map", "retrieval_chance_visible", "retrieval_map_visible"
        metrics |= dict(zip(names, means, strict=True))
    if left_out := len(queries) - len(answers):
        log.warning("%d queries left out: another split's frame, or no visible answer.", left_out)
    return Scores(
        metrics={name: 100 * float(value) for name, value in metrics.items()},
        protocol=PROTOCOL,
        split=split.name,
        frames=len(split),
        frames_left_out=len(split.left_out),
        classes=[] if model.needs_lidar else ["occupied"],
        queries=len(answers),
        queries_left_out=left_out,
        retrieval_ap_visible={
            text: 100 * float(np.mean([a.ap_visible for a in answers if a.text == text]))
            for text in sorted({answer.text for answer in answers})
        },
    )


def occupancy_confusion(prediction: Prediction) -> Int[np.ndarray, "2 2"]:
    """Empty and occupied, on the voxels of the paper's grid that the frame's sweep observed."""
    grid, frame = occupancy.PAPER_GRID, prediction.frame
    truth = occupancy.ground_truth(frame.require_lidar().read())
    paper_from_ego = np.linalg.inv(frame.ego_from_grid(grid) @ grid.metres_from_voxel)
    predicted = geometry.resample_occupancy(
        prediction.occupied, paper_from_ego @ prediction.ego_from_voxel, grid.shape
    )
    return overlap.confusion(truth.occupied[truth.observed], predicted[truth.observed], 2)


def _answer(prediction: Prediction, queries: Sequence[retrieval.Query]) -> Iterator[_Answer]:
    points = prediction.frame.points_in_ego()
    scores = _point_scores(prediction, points, [query.text for query in queries])
    for query, score in zip(queries, scores.T, strict=True):
        relevant, visible = query.read(len(points))
        if relevant[visible].any():
            yield _Answer(
                query.text,
                ranking.average_precision(relevant, score),
                relevant[visible].mean(),
                ranking.average_precision(relevant[visible], score[visible]),
            )


def _point_scores(
    prediction: Prediction, points: Float[np.ndarray, "points 3"], texts: Sequence[str]
) -> Float[np.ndarray, "points texts"]:
    """Invalid returns keep their rows, which annotations count, and rank last."""
    valid = ~np.isnan(points[:, 0])
    scores = np.zeros((len(points), len(texts)), np.float32)
    features = prediction.features_at(points[valid])
    scores[valid] = prediction.predictor.scorer.relevance(features, texts)
    return scores
