"""A folder of frames, and how it is divided into splits."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, overload

from data_pipeline import files
from data_pipeline.errors import InputError
from data_pipeline.frame import Frame

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One of `total` equal shares of some work, counted from 0."""

    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> "Part":
        number, _, total = text.partition("/")
        if not (number.isdecimal() and total.isdecimal() and int(number) < int(total)):
            raise InputError(f"'{text}' must be I/N, with I from 0 to N - 1.")
        return cls(int(number), int(total))

    def of(self, split: "Split") -> "Split":
        return split[self.number :: self.total]


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """A frame that the dataset lists but that cannot be used."""

    id: str
    scene: str
    reason: str  # Frames are counted by it.
    detail: str = ""  # A sentence that names the file.
    follows: str | None = None  # The id of the last usable frame before it.


@dataclasses.dataclass(frozen=True)
class Split(Sequence[Frame]):
    """The usable frames of one split, in time order within each scene."""

    name: str
    frames: tuple[Frame, ...]
    left_out: tuple[LeftOut, ...] = ()

    @classmethod
    def of(cls, name: str, found: Collection[Frame | LeftOut]) -> "Split":
        frames: list[Frame] = []
        left_out = []
        for frame in found:
            if isinstance(frame, Frame):
                frames.append(frame)
            else:
                left_out.append(
                    dataclasses.replace(frame, follows=frames[-1].id if frames else None)
                )
        return cls(name, tuple(frames), tuple(left_out))

    @overload
    def __getitem__(self, index: int) -> Frame: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "Frame | Split":
        if isinstance(index, slice):
            return dataclasses.replace(self, frames=self.frames[index])
        return self.frames[index]

    def __iter__(self) -> Iterator[Frame]:
        return iter(self.frames)

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def ids(self) -> set[str]:
        """With those of the frames that are left out."""
        return {frame.id for frame in self.frames} | {frame.id for frame in self.left_out}

    def share_of_scenes(self, share: float) -> "Split":
        """The frames of that share of the scenes, spread evenly over their sorted names."""
        scenes = sorted({frame.scene for frame in self})
        count = max(round(share * len(scenes)), 1)
        kept = {scenes[index * len(scenes) // count] for index in range(count)}
        return dataclasses.replace(self, frames=tuple(f for f in self if f.scene in kept))

    def spread(self, count: int) -> "Split":
        """At most `count` frames, from all over the split."""
        return self[:: -(-len(self) // count)]

    def summary(self) -> str:
        """How many keyframes there are, how many were left out, and why."""
        text = f"{len(self)} keyframes"
        if self.left_out:
            reasons = collections.Counter(frame.reason for frame in self.left_out)
            causes = "; ".join(f"{count} with {reason}" for reason, count in reasons.items())
            text += f", {len(self.left_out)} more left out ({causes})"
        return text

    def why_empty(self) -> str:
        cure = f"{self.left_out[0].detail} See `pop3d check`." if self.left_out else "Add some."
        return f"{self.summary()}. {cure}"


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What a source found under `root`. `archives` names the download that holds each scene."""

    root: Path
    kind: str
    frames: Split
    official_splits: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    label_names: Mapping[int, str] = dataclasses.field(default_factory=dict)
    archives: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def split(self, name: str | None = None) -> Split:
        """Selects frames; all of them without a name.

        `name` is looked up as `splits/NAME.txt` under the root, then as an official split, then
        as the path of a list. A list holds one scene name or frame id a line. Where there is
        no "train" or "val", they are those that training would use.
        """
        if name is None:
            return self.frames
        if name in ("train", "val") and not (name in self.official_splits or self._has(name)):
            return self.training_splits()[name == "val"]
        if not (split := self.select(name, self._members(name))):
            raise InputError(f"The split '{name}' of {self.root} has {split.why_empty()}")
        return split

    def validation_split(self, val: str = "val", train: str = "train") -> Split:
        """The split `val`. If there is none: what `train` leaves, or else a tenth of the data."""
        if val != "val" or self._has(val):
            return self.split(val)
        if train != "train" or self._has(train):
            return self._rest(val, self.split(train))
        frames = list(self._by_id(val, self._outside(Split("none", ()))))
        scenes = sorted({frame.scene for frame in frames})
        if len(scenes) < 2:  # In one piece, since neighbouring frames look alike.
            frames.sort(key=lambda frame: frame.timestamp_us)
            last = frames[len(frames) * 9 // 10 :]
            log.info("No splits and one scene: holding out its last %d frames.", len(last))
            ids = {frame.id for frame in last}
            return self._by_id(val, ids | {f.id for f in self.frames.left_out if f.follows in ids})
        held_out = scenes[9::10] or scenes[-1:]
        log.info("No splits: holding out every tenth scene (%s).", ", ".join(held_out))
        return self.select(val, set(held_out))

    def training_splits(self, train: str = "train", val: str = "val") -> tuple[Split, Split]:
        """Disjoint training and validation frames. With no `train`, training takes the rest."""
        validation = self.validation_split(val, train)
        listed = train != "train" or self._has(train)
        training = self.split(train) if listed else self._rest(train, validation)
        if shared := {frame.id for frame in training} & {frame.id for frame in validation}:
            raise InputError(
                f"The splits '{train}' and '{val}' share {len(shared)} frames, such as "
                f"{min(shared)}. Remove them from one, or validation would score training data."
            )
        return training, validation

    def split_names(self) -> list[str]:
        """The splits that have a list of their own, or an official frame here."""
        listed = {path.stem for path in self.root.glob("splits/*.txt")}
        return sorted(filter(self._has, {*listed, *self.official_splits}))

    def _list_file(self, name: str) -> Path:
        return self.root / "splits" / f"{name}.txt"

    def _has(self, name: str) -> bool:
        official = set(self.official_splits.get(name, ()))
        return self._list_file(name).is_file() or bool(self.select(name, official))

    def _members(self, name: str) -> set[str]:
        if self._list_file(name).is_file():
            return self._read_list(self._list_file(name))
        if name in self.official_splits:
            return set(self.official_splits[name])
        if files.path(name).is_file():
            return self._read_list(files.path(name))
        known = self.split_names()
        raise InputError(
            f"{self.root} has no split '{name}'. Give the path of a list of scenes or frame ids"
            + (f", or one of: {', '.join(known)}." if known else ".")
        )

    def _read_list(self, path: Path) -> set[str]:
        listed: list[Frame | LeftOut] = [*self.frames, *self.frames.left_out]
        known = {frame.id for frame in listed} | {frame.scene for frame in listed}
        kind = f"scene or frame of {self.root}"
        return set(files.read_list(path, known, kind, "scene name or frame id"))

    def select(self, name: str, members: set[str]) -> Split:
        """The frames whose id or scene is among `members`."""
        return Split(
            name,
            tuple(f for f in self.frames if f.id in members or f.scene in members),
            tuple(f for f in self.frames.left_out if f.id in members or f.scene in members),
        )

    def _by_id(self, name: str, ids: set[str]) -> Split:
        """Unlike `select`, it cannot take an id for the name of a scene."""
        frames = tuple(frame for frame in self.frames if frame.id in ids)
        return Split(name, frames, tuple(f for f in self.frames.left_out if f.id in ids))

    def _outside(self, taken: Split) -> set[str]:
        """The ids that are neither `taken` nor kept for testing."""
        test = self.select("test", self._members("test")) if self._has("test") else taken
        return self.frames.ids - taken.ids - test.ids

    def _rest(self, name: str, taken: Split) -> Split:
        rest = self._by_id(name, self._outside(taken))
        if not rest:
            raise InputError(
                f"Every frame of {self.root} is in '{taken.name}' or 'test', so none is left for "
                f"'{name}'. List scene names or frame ids in splits/train.txt and splits/val.txt."
            )
        log.info("No '%s' split: taking the %d frames outside '%s'.", name, len(rest), taken.name)
        return rest
