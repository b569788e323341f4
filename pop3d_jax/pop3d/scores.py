"""The result of an evaluation, as a table and as JSON."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from data_pipeline import classes, files

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Scores:
    """All scores are in percent. docs/formats.md explains the fields."""

    metrics: dict[str, float]
    protocol: str
    prompts: str | None
    given_lidar: bool
    split: str
    frames: int
    frames_left_out: int
    classes: list[str]
    per_class: dict[str, dict[str, float]]
    queries: int
    queries_left_out: int
    retrieval_ap_visible: dict[str, float]

    def save(self, path: str | Path) -> None:
        files.write_json(
            files.path(path), {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        )

    def __str__(self) -> str:
        asked = f", {self.queries} queries" if self.queries else ""
        lost = f", {self.frames_left_out} more left out" if self.frames_left_out else ""
        heading = (
            f"Protocol '{self.protocol}' on '{self.split}': {self.frames} frames{lost}{asked}."
        )
        named = [n for n in classes.NAMES if any(n in each for each in self.per_class.values())]
        tables = (
            _table("metric", list(self.metrics), {"%": self.metrics}),
            _table("class", named, self.per_class),
            _table("query", list(self.retrieval_ap_visible), {"ap": self.retrieval_ap_visible}),
        )
        return "\n\n".join([heading, *filter(None, tables)])


def _table(corner: str, rows: list[str], columns: Mapping[str, Mapping[str, float]]) -> str:
    if not rows:
        return ""
    lines = [[corner, *columns]]
    lines += [[r, *(f"{c[r]:.1f}" if r in c else "-" for c in columns.values())] for r in rows]
    width = max(len(line[0]) for line in lines)
    return "\n".join(f"{a:{width}}" + "".join(f"{cell:>11}" for cell in b) for a, *b in lines)
