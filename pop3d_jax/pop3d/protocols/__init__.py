"""The ways to score a prediction. docs/evaluation.md defines each."""

from collections.abc import Sequence
from pathlib import Path

from data_pipeline.errors import InputError
from pop3d_jax.pop3d.protocols import objects, occ3d, paper, raycast
from pop3d_jax.pop3d.protocols.protocol import Counts, Prompted, Protocol, Summary

_BY_NAME: dict[str, type[Protocol]] = {
    "raycast": raycast.Raycast,
    "objects": objects.Objects,
    "paper": paper.Paper,
    "boxes": paper.Boxes,
    "occ3d": occ3d.Occ3D,
}


def choose(
    names: Sequence[str | Path], prompts: str | Path | None, labels: Path | None
) -> dict[str, Protocol]:
    """Each protocol under its name. An option that none of them takes is refused."""
    chosen = {str(name): _create(str(name), prompts, labels) for name in names}
    if not chosen:
        raise InputError("Name at least one protocol.")
    for option, value, taker in ("prompts", prompts, Prompted), ("labels", labels, occ3d.Occ3D):
        if value and not any(isinstance(each, taker) for each in chosen.values()):
            raise InputError(f"The protocol '{'+'.join(chosen)}' takes no {option}.")
    return chosen


def summarise(name: str, counts: Counts) -> Summary:
    return _BY_NAME[name].summarise(counts)


def _create(name: str, prompts: str | Path | None, labels: Path | None) -> Protocol:
    if name not in _BY_NAME:
        raise InputError(f"There is no protocol '{name}', only {', '.join(_BY_NAME)}.")
    kind = _BY_NAME[name]
    if issubclass(kind, occ3d.Occ3D):
        return kind(prompts, labels)
    return kind(prompts) if issubclass(kind, Prompted) else kind()
