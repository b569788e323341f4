"""The arguments that all three implementations take."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Array, Float, Int

Shapes: TypeAlias = tuple[tuple[int, int], ...]  # The height and width of each level.
Output: TypeAlias = Float[Array, "views queries heads c"]
Gradients: TypeAlias = tuple[Array, Array, Array]  # Of values, positions and weights.

MAX_LEVELS = 8


class Inputs(NamedTuple):
    """Attributes:
    values: The cells of all levels, row by row and one level after another.
    positions: (x, y) in each level's own cells. Cell centres lie at whole numbers, and cells
        outside a map read zero.
    counts: How many queries of each view are real. The rest give zeros.
    """

    values: Float[Array, "views cells heads c"]
    positions: Float[Array, "views queries heads levels points 2"]
    weights: Float[Array, "views queries heads levels points"]
    counts: Int[Array, "views"]

    def check(self, shapes: Shapes) -> None:
        """The fused kernel indexes memory by these shapes."""
        views, _, heads, _ = self.values.shape
        _, queries, _, _, points = self.weights.shape
        samples = (views, queries, heads, len(shapes), points)
        cells = sum(height * width for height, width in shapes)
        wanted = (views, cells, *self.values.shape[2:]), (*samples, 2), samples, (views,)
        if (found := tuple(x.shape for x in self)) != wanted:
            raise ValueError(f"With levels {shapes}, the shapes must be {wanted}, not {found}.")
        if not 0 < len(shapes) <= MAX_LEVELS or np.min(shapes) < 1 or cells >= 2**31:
            raise ValueError(f"Give 1 to {MAX_LEVELS} levels, with fewer than 2**31 cells in all.")
        if self.values.dtype not in ("float32", "bfloat16"):
            raise TypeError(f"The values must be float32 or bfloat16, not {self.values.dtype}.")

    @classmethod
    def random(
        cls, shapes: Shapes, *, views: int, queries: int, heads: int, channels: int, points: int
    ) -> "Inputs":
        """For checks and timings. About a sixth of the samples lie outside their map."""
        rng = np.random.default_rng(0)
        samples = views, queries, heads, len(shapes), points
        cells = sum(height * width for height, width in shapes)
        uv = 1.1 * rng.random((*samples, 2), np.float32) - 0.05
        arrays: list = [
            rng.standard_normal((views, cells, heads, channels), np.float32),
            uv * np.array(shapes, np.float32)[:, None, ::-1] - 0.5,
            rng.random(samples, np.float32) * (2 / len(shapes) / points),
            np.full(views, queries, np.int32),
        ]
        return cls(*arrays)
