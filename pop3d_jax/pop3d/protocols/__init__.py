"""The ways to score a prediction. docs/evaluation.md defines each."""

from data_pipeline.errors import InputError
from pop3d_jax.pop3d.protocols import occ3d, paper, raycast
from pop3d_jax.pop3d.protocols.protocol import Protocol

_BY_NAME: dict[str, type[Protocol]] = {
    "raycast": raycast.Raycast,
    "paper": paper.Paper,
    "boxes": paper.Boxes,
    "occ3d": occ3d.Occ3D,
}


def named(name: str) -> type[Protocol]:
    if name not in _BY_NAME:
        raise InputError(f"There is no protocol '{name}', only {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
