"""Serves shuffled batches through Grain. The batch of a step depends on the seed and step alone."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from etils import epy

from data_pipeline.padding import pad

with epy.lazy_imports():  # Predicting needs neither.
    import grain
    import tree

Example = TypeVar("Example")


def batches(
    count: int,
    make_example: Callable[[int, np.random.Generator], Example],
    *,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    workers: int | None = None,
) -> Iterator[Example]:
    """Endless batches of `make_example(index, rng)`, a tree of arrays, for indices below `count`.

    An array whose shape varies is padded to the largest it has had so far. So shapes settle, and
    with them the compiled program, yet nothing is ever cut off.
    """
    dataset: Any = grain.MapDataset.range(count).seed(seed).shuffle().repeat()
    dataset = dataset.random_map(make_example)[first_step * batch_size :]
    threads = workers or min(os.cpu_count() or 1, 16)
    examples = iter(dataset.to_iter_dataset(grain.ReadOptions(threads, threads + batch_size)))
    largest: dict[tuple[Any, ...], np.ndarray] = {}

    def stack(path: tuple[Any, ...], *arrays: np.ndarray) -> np.ndarray:
        shapes = [array.shape for array in arrays]
        largest[path] = np.max([largest.get(path, shapes[0]), *shapes], axis=0)
        padded = [pad(array, largest[path].tolist()) for array in arrays]
        return np.stack(padded) if len(padded) > 1 else padded[0][None]

    try:
        while True:
            yield tree.map_structure_with_path(stack, *(next(examples) for _ in range(batch_size)))
    finally:
        examples.close()
