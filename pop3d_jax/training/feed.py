"""Keeps the next batch ready on the devices."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Sharding


class Feed(Iterator[Any]):
    """Another thread assembles and transfers a batch while the one before is in use."""

    def __init__(self, batches: Iterator[Any], sharding: Sharding) -> None:
        self._fetch = lambda: jax.device_put(next(batches), sharding)
        self._thread = ThreadPoolExecutor(1)
        self._ahead = self._thread.submit(self._fetch)
        self._waited = 0.0

    def __next__(self) -> Any:
        start = time.monotonic()
        batch = self._ahead.result()
        self._waited += time.monotonic() - start
        self._ahead = self._thread.submit(self._fetch)
        return batch

    def take_seconds_waited(self) -> float:
        """How long callers have waited since the last time that this was asked."""
        waited, self._waited = self._waited, 0.0
        return waited

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
