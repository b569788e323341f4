"""Builds TFDS datasets of ArrayRecord shards that resume, are shared and never go stale.

    ROOT/NAME-<hash of the settings>/settings.json
    ROOT/NAME-<hash of the settings>/part-<hash of the keys>/    one TFDS dataset, and keys.json

An example is found by its key, a fingerprint of its input. Asking for keys that no finished
part holds adds a part with just those, so runs on overlapping splits share their work.
"""

import abc
import hashlib
import itertools
import json
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from etils import epath, epy
from tqdm import tqdm

from data_pipeline import files
from data_pipeline.dataset import Part

with epy.lazy_imports():  # Predicting needs neither.
    import tensorflow_datasets as tfds
    from array_record.python import array_record_module

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# An interruption loses at most one shard, but a reader keeps every shard open.
_MIN_SHARD_LENGTH, _MAX_SHARDS = 4, 256

Example: TypeAlias = dict[str, Any]
Item = TypeVar("Item")


def tensor(dtype: type, *shape: int | None) -> "tfds.features.Tensor":
    """A tensor stored as raw bytes. TFDS's default encoding would round float64 to float32."""
    return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")


class Records(Sequence[Example]):
    """Random access to prepared examples, in the order they were asked for."""

    def __init__(self, locations: Sequence[tuple[Path, int]]) -> None:
        self._locations = locations
        self._parts = {
            part: tfds.builder_from_directory(part).as_data_source("train")
            for part in {part for part, _ in locations}
        }

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        part, row = self._locations[index]
        return self._parts[part][row]


class Builder(abc.ABC, Generic[Item]):
    """Turns items into stored examples, one each."""

    name: ClassVar[str]
    features: "tfds.features.FeaturesDict"
    settings: dict[str, Any]  # Everything besides the item that determines its example.

    @abc.abstractmethod
    def key(self, item: Item) -> str:
        """Changes whenever the item's content does."""

    @abc.abstractmethod
    def examples(self, items: Sequence[Item]) -> Iterator[Example]:
        """One example for each item, in order."""

    def folder(self, root: Path) -> Path:
        return root / f"{self.name}-{_hash([FORMAT_VERSION, self.settings])}"

    def build(self, root: Path, items: Sequence[Item]) -> None:
        """Adds what `root` lacks. Processes with different items can do so at the same time."""
        folder = self.folder(files.absolute(root))
        keys, stored = files.map_reading(self.key, items), _index(folder)
        if missing := {k: item for k, item in zip(keys, items, strict=True) if k not in stored}:
            log.info("Preparing %d of %d %s in %s.", len(missing), len(keys), self.name, folder)
            settings = {"format_version": FORMAT_VERSION, **self.settings}
            files.write_json(folder / "settings.json", settings)
            self._write_part(folder / f"part-{_hash(list(missing))}", missing)

    def prepare(self, root: Path, items: Sequence[Item], part: Part = Part()) -> Records:
        """Builds a part of the items, waits for other hosts to build the rest, and opens all."""
        self.build(root, items[part.number :: part.total])
        folder, keys = self.folder(files.absolute(root)), files.map_reading(self.key, items)
        for seconds in itertools.count():
            stored = _index(folder)
            if part.total == 1 or stored.keys() >= set(keys):
                break
            if seconds % 300 == 30:
                log.warning("Waiting for other hosts to add their frames to %s.", folder)
            time.sleep(1)
        return Records([stored[key] for key in keys])

    def _write_part(self, part: Path, items_by_key: dict[str, Item]) -> None:
        items = list(items_by_key.values())
        length = max(_MIN_SHARD_LENGTH, math.ceil(len(items) / _MAX_SHARDS))
        groups = [items[start : start + length] for start in range(0, len(items), length)]
        shards = {
            part / f"{self.name}-train.array_record-{index:05d}-of-{len(groups):05d}": group
            for index, group in enumerate(groups)
        }
        done = sum(len(group) for path, group in shards.items() if path.exists())
        with tqdm(total=len(items), initial=done, desc=self.name, unit="frame") as progress:
            for path, group in shards.items():
                if not path.exists():
                    self._write_shard(path, self.examples(group), progress)

        split = tfds.core.SplitInfo(
            name="train",
            shard_lengths=[len(group) for group in groups],
            num_bytes=sum(epath.Path(path).stat().length for path in shards),
        )
        tfds.folder_dataset.write_metadata(
            data_dir=part,
            features=self.features,
            split_infos=[split],
            version=f"{FORMAT_VERSION}.0.0",
            check_data=False,  # The check needs TensorFlow.
        )
        # Last, because it marks the part finished.
        files.write_json(part / "keys.json", list(items_by_key))

    def _write_shard(self, path: Path, examples: Iterable[Example], progress: tqdm) -> None:
        with files.atomically(path) as scratch:
            # Grain needs groups of one record. JPEGs and quantised features do not compress.
            writer = array_record_module.ArrayRecordWriter(
                str(scratch), "group_size:1,uncompressed"
            )
            try:
                for example in examples:
                    writer.write(self.features.serialize_example(example))
                    progress.update()
            finally:
                writer.close()


def _index(folder: Path) -> dict[str, tuple[Path, int]]:
    return {
        key: (listing.parent, row)
        for listing in sorted(folder.glob("part-*/keys.json"))
        for row, key in enumerate(json.loads(listing.read_bytes()))
    }


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
