"""Serves shuffled batches through Grain. The batch of a step depends on the seed and step alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epy

from data_pipeline.padding import pad

with epy.lazy_imports():  # Predicting needs neither.
    import grain
    import tree

Example = TypeVar("Example")


def _order(count: int, seed: int) -> Any:
    return grain.MapDataset.range(count).seed(seed).shuffle().repeat()


def indices(count: int, step: int, *, batch_size: int, seed: int) -> list[int]:
    """Which examples make the batch of a step, counted from 1."""
    return list(_order(count, seed)[(step - 1) * batch_size : step * batch_size])


def batches(
    count: int,
    make_example: Callable[[int, np.random.Generator], Example],
    *,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    rows: Sequence[int] | None = None,
    workers: int | None = None,
) -> Iterator[Example]:
    """Endless batches of `make_example(index, rng)`, a tree of arrays, for indices below `count`.

    With `rows`, only those of each batch are made. Arrays are padded to the largest in their batch.
    """
    own = range(batch_size) if rows is None else rows
    everything = _order(count, seed).random_map(make_example)

    def example(position: int) -> Example:
        step, row = divmod(position, len(own))
        return everything[(first_step + step) * batch_size + own[row]]

    threads = workers or min(os.cpu_count() or 1, 16)
    options = grain.ReadOptions(threads, threads + len(own))
    examples: Any = iter(grain.MapDataset.range(1 << 48).map(example).to_iter_dataset(options))
    try:
        while True:
            yield tree.map_structure(_stack, *(next(examples) for _ in own))
    finally:
        examples.close()


def _stack(*arrays: np.ndarray) -> np.ndarray | None:
    if arrays[0] is None:
        return None
    if len(arrays) == 1:
        return arrays[0][None]
    largest = [max(lengths) for lengths in zip(*(array.shape for array in arrays), strict=True)]
    return np.stack([pad(array, largest) for array in arrays])
