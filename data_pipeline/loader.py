"""Serves shuffled batches through Grain. The batch of a step depends on the seed and step alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import grain
import numpy as np
import tree

Example = TypeVar("Example")


def round_up(count: int, multiple: int) -> int:
    """The smallest positive multiple that holds `count`."""
    return max(count + -count % multiple, multiple)


def pad(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Lengthens the leading axes: signed integers, being indices, with -1, and others with 0."""
    widths = [(0, target - size) for size, target in zip(array.shape, shape, strict=False)]
    widths += [(0, 0)] * (array.ndim - len(widths))
    if not np.any(widths):
        return array
    return np.pad(array, widths, constant_values=-1 if array.dtype.kind == "i" else 0)


def batches(
    count: int,
    make_example: Callable[[int, np.random.Generator], Example],
    *,
    batch_size: int,
    seed: int,
    first_step: int = 0,
) -> Iterator[Example]:
    """Endless batches of `make_example(index, rng)`, a tree of arrays, for indices below `count`.

    Each array is padded to the largest shape it has had so far. Shapes therefore settle after a
    few steps, and with them the compiled program, yet nothing is ever cut off.
    """
    dataset: Any = grain.MapDataset.range(count).seed(seed).shuffle().repeat()
    dataset = dataset.random_map(make_example)[first_step * batch_size :]
    threads = min(os.cpu_count() or 1, 16)
    examples = iter(dataset.to_iter_dataset(grain.ReadOptions(threads, threads + batch_size)))
    largest: dict[tuple[Any, ...], np.ndarray] = {}

    def stack(path: tuple[Any, ...], *arrays: np.ndarray) -> np.ndarray:
        shapes = [array.shape for array in arrays]
        largest[path] = np.max([largest.get(path, shapes[0]), *shapes], axis=0)
        return np.stack([pad(array, largest[path].tolist()) for array in arrays])

    try:
        while True:
            yield tree.map_structure_with_path(stack, *(next(examples) for _ in range(batch_size)))
    finally:
        examples.close()
