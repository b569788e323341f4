"""Scores a model on a split, on all devices, by one protocol and any retrieval queries."""

import collections
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_pipeline import retrieval
from data_pipeline.dataset import Split
from data_pipeline.errors import InputError
from data_pipeline.frame import Frame
from pop3d_jax import sharding
from pop3d_jax.pop3d import prompts as prompt_files
from pop3d_jax.pop3d.prediction import Predictor
from pop3d_jax.pop3d.protocols import occ3d, paper, ranking, raycast
from pop3d_jax.pop3d.protocols.protocol import Classifier, Counts, Protocol
from pop3d_jax.pop3d.scores import Scores

log = logging.getLogger(__name__)


def evaluate(
    model: Predictor,
    split: Split,
    queries: Sequence[retrieval.Query] = (),
    *,
    protocol: str = "raycast",
    prompts: str | Path | None = None,
    labels: str | Path | None = None,
) -> Scores:
    """Scores all frames of `split`, and those of `queries` that ask about them.

    Args:
        protocol: "raycast", "paper", "boxes" or "occ3d".
        prompts: Replaces the protocol's words for its classes; see `prompts.classifier`.
        labels: Occ3D's gts folder.
    """
    rules = _protocol(protocol, labels)
    by_frame = collections.defaultdict(list)
    for query in queries:
        by_frame[query.frame_id].append(query)
    if queries and not any(frame.id in by_frame for frame in split):
        raise InputError(f"No retrieval query asks about a frame of the split '{split.name}'.")
    if not split or len({frame.id for frame in split}) < len(split):
        raise InputError(f"The split '{split.name}' is empty, or holds a frame twice.")
    if prompts and not rules.prompts:
        raise InputError(f"The protocol '{protocol}' has no classes, so it takes no prompts.")
    if model.needs_lidar and not (queries or rules.prompts):
        raise InputError(
            "A teacher is given the sweep, so it gets no score for occupancy. Give a list with "
            "--retrieval, or a protocol with classes."
        )
    for frame in split:
        rules.check(frame)

    # All text is embedded here, so that a bad phrase fails early and the threads only read.
    prompts = prompts or rules.prompts
    classify: Classifier = prompt_files.classifier(model, prompts) if prompts else _no_classes
    if texts := [query.text for frame in split for query in by_frame[frame.id]]:
        model.scorer.learn(texts)

    def score(replica: Predictor, frame: Frame) -> tuple[Counts, list[ranking.Ranked]]:
        prediction, asked = replica.predict(frame), by_frame.get(frame.id)
        own = protocol == "paper"
        ranked = list(ranking.rank(prediction, asked, own_visibility=own)) if asked else []
        return rules.count(prediction, classify), ranked

    totals: Counts = {}
    ranked = []
    results = sharding.share_out(score, model.replicas(), split)
    for counts, more in tqdm(results, "evaluating", len(split), unit="frame", leave=False):
        totals = {name: totals.get(name, 0) + count for name, count in counts.items()}
        ranked += more

    summary = rules.summarise(totals)
    geometry = {} if model.needs_lidar else summary.geometry
    if left_out := len(queries) - len(ranked):
        log.warning("%d queries left out: another split's frame, or no visible answer.", left_out)
    return Scores(
        metrics=_percent({**geometry, **summary.meaning, **ranking.means(ranked)}),
        protocol=protocol,
        prompts=str(prompts) if prompts else None,
        given_lidar=model.needs_lidar,
        split=split.name,
        frames=len(split),
        frames_left_out=len(split.left_out),
        classes=summary.classes if geometry or summary.meaning else [],
        per_class={name: _percent(column) for name, column in summary.per_class.items()},
        queries=len(ranked),
        queries_left_out=left_out,
        retrieval_ap_visible=_percent(ranking.by_text(ranked)),
    )


def _protocol(name: str, labels: str | Path | None) -> Protocol:
    if (name == "occ3d") != (labels is not None):
        raise InputError("The protocol 'occ3d', and no other, takes a folder of labels.")
    if labels is not None:
        return occ3d.Occ3D(Path(labels))
    plain = {"raycast": raycast.Raycast(), "paper": paper.Paper(), "boxes": paper.Boxes()}
    if name not in plain:
        raise InputError(f"There is no protocol '{name}', only {', '.join(plain)} and occ3d.")
    return plain[name]


def _no_classes(features: np.ndarray, /) -> np.ndarray:
    raise TypeError("A protocol that classifies must name its prompts.")


def _percent(shares: Mapping[str, float]) -> dict[str, float]:
    return {name: 100 * float(share) for name, share in shares.items() if not np.isnan(share)}
