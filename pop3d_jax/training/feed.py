"""Keeps the next batch ready on the devices, in shapes that seldom change."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from data_pipeline.padding import pad
from pop3d_jax import hosts


class Feed(Iterator[Any]):
    """Another thread assembles and transfers this host's rows of a batch while the last is in use.

    Each array is padded to the largest shape that it has had on any host. So shapes settle, and
    with them the compiled program, yet nothing is ever cut off.
    """

    def __init__(self, batches: Iterator[Any], sharding: Sharding, batch_size: int) -> None:
        self._batches, self._sharding, self._batch_size = batches, sharding, batch_size
        self._sizes: Any = 0  # All arrays' shapes after their first axis, end to end.
        self._waited = 0.0
        self._thread = ThreadPoolExecutor(1)
        self._ahead = self._thread.submit(self._fetch)

    def __next__(self) -> Any:
        start = time.monotonic()
        batch, sizes, placed = self._ahead.result()
        self._waited += time.monotonic() - start
        self._sizes = hosts.maximum(sizes)
        self._ahead = self._thread.submit(self._fetch)
        return placed if np.array_equal(sizes, self._sizes) else self._place(batch, self._sizes)

    def take_seconds_waited(self) -> float:
        """How long callers have waited since the last time that this was asked."""
        waited, self._waited = self._waited, 0.0
        return waited

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _fetch(self) -> tuple[Any, np.ndarray, Any]:
        batch = next(self._batches)
        own = [size for array in jax.tree.leaves(batch) for size in array.shape[1:]]
        sizes = np.maximum(own, self._sizes)
        return batch, sizes, self._place(batch, sizes)

    def _place(self, batch: Any, sizes: np.ndarray) -> Any:
        remaining = iter(sizes.tolist())

        def place(array: np.ndarray) -> jax.Array:
            shape = [next(remaining) for _ in array.shape[1:]]
            padded, whole = pad(array, (len(array), *shape)), (self._batch_size, *shape)
            return jax.make_array_from_process_local_data(self._sharding, padded, whole)

        return jax.tree.map(place, batch)
