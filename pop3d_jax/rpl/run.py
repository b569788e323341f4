"""An RPL run: street images with objects pasted in, a frozen segmenter, and its branch."""

import copy
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from data_pipeline import files, records
from data_pipeline.errors import InputError
from data_pipeline.photos import crops, open_album, outliers
from data_pipeline.photos.photo import Photo, Sample, Selection
from data_pipeline.photos.streets import CITYSCAPES
from pop3d_jax import segmenter
from pop3d_jax.backbones.pretrained import Params, checksum
from pop3d_jax.metrics.scores import Scores
from pop3d_jax.rpl import evaluation, objective
from pop3d_jax.rpl import network as branch
from pop3d_jax.rpl.model import Description, Model, abstract_params
from pop3d_jax.rpl.recipe import Recipe
from pop3d_jax.segmenter import shots
from pop3d_jax.segmenter.network import DeepLab
from pop3d_jax.training import cost, trainer
from pop3d_jax.training import run as shared
from pop3d_jax.training.monitor import Report
from pop3d_jax.training.step import Loss

log = logging.getLogger(__name__)


class Run(shots.Run[Model]):
    recipe: Recipe

    def __init__(
        self,
        recipe: Recipe,
        data: str | Path,
        workdir: str | Path,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(recipe, workdir, recipe.data.prepared)
        if not (recipe.segmenter and recipe.outliers):
            raise InputError("RPL needs --config.segmenter=MODEL and --config.outliers=COCO.")
        album = open_album(data)
        train, self.validation = album.training_splits(
            recipe.data.train_split, recipe.data.val_split
        )
        self.recipe, self.frozen = recipe, segmenter.load(recipe.segmenter)
        self.network = DeepLab(self.frozen.spec.at(recipe.image_size), len(self.frozen.classes))
        self.backbone_spec = self.network.spec.backbone
        self.uses_kernel = bool(self.backbone_spec.deformable_stages)
        self.objects, self.validation_objects = _objects(recipe)
        log.info(
            "Training: %d images and %d of objects. Validation: %d and %d.",
            *map(
                len, (train.photos, self.objects, self.validation.photos, self.validation_objects)
            ),
        )
        listed = hashlib.sha256(repr([(own.id, own.mask) for own in self.objects]).encode())
        settings = recipe.crops, recipe.pasting, listed.hexdigest()
        self.training = self.shots(train.photos, self._render, settings)
        self._streets = len(self.training)
        self._sources = [
            shots.Shot(own, 0, self._window, repr(recipe.image_size)) for own in self.objects
        ]
        if recipe.data.cached_crops and recipe.contrast_weight:
            self.training += self._sources
        self.start = Model.load(init_from) if init_from else None
        if self.start and checksum(self.start.segmenter.params) != checksum(self.frozen.params):
            raise InputError(f"The branch of {init_from} is for another segmenter.")

    @functools.cached_property
    def description(self) -> Description:
        start = f"{checksum(self.start.params):08x}" if self.start else "scratch"
        summary = f"{self._streets} crops, {self.fingerprint}"
        weights = f"{checksum(self.frozen.params):08x}"
        return Description(self.recipe, self.frozen.description, weights, summary, start)

    @property
    def backbone(self) -> Params:
        return self.frozen.params["backbone"]

    def stages(self) -> Iterator[shared.Stage]:
        fresh = branch.first_params(
            self.network, self.frozen.params, jax.random.key(self.recipe.seed)
        )
        make = functools.partial(self._pair, stored := self.sources())
        task = trainer.Task(
            params=self.start.params if self.start else fresh,
            trains=branch.trains,
            loss=functools.partial(objective.loss, self.recipe, self.network),
            validate=self._validate,
            track=segmenter.objective.track,
            **self.batching(stored, make, self.recipe.group_size, range(self._streets)),
        )
        yield task, self.recipe

    def model(self, params: Params) -> Model:
        return Model(self.description, params)

    def scores(self, params: Params) -> Scores:
        split = self.validation
        metrics = evaluation.score(self.model(params), self.pasted(split))
        return Scores(metrics, "pasted", split.name, len(split.photos), split.unlabelled, [], {})

    def pasted(self, split: Selection) -> list[Callable[[], Sample]]:
        """Whole images, each with the same objects every time, which training has not seen."""

        def render(photo: Photo, rng: np.random.Generator) -> Sample:
            sources = self._choose(self.validation_objects, rng)
            return outliers.paste(self.recipe.pasting, photo.read_sample(), sources, rng)

        return [shots.Shot(photo, 0, render, "").fixed for photo in split.photos]

    def _choose(self, objects: Sequence[Photo], rng: np.random.Generator) -> list[Sample]:
        return [
            objects[n].read_sample()
            for n in outliers.choose(self.recipe.pasting, len(objects), rng)
        ]

    def _render(self, photo: Photo, rng: np.random.Generator) -> Sample:
        sources = self._choose(self.objects, rng)
        street = crops.random(self.recipe.crops, photo.read_sample(), self.recipe.image_size, rng)
        return outliers.paste(self.recipe.pasting, street, sources, rng)

    def _window(self, photo: Photo, _: np.random.Generator) -> Sample:
        return crops.window(photo.read_sample(), self.recipe.image_size)

    def _pair(
        self,
        stored: Sequence[Sequence[records.Example]],
        own: records.Example,
        rng: np.random.Generator,
    ) -> objective.Pair:
        # The same draw as the one that `_render` begins with.
        twin = own["shot"].rng() if self.builders else copy.deepcopy(rng)
        first = outliers.choose(self.recipe.pasting, len(self.objects), twin)[0]
        street = self.example(own, rng)
        if not self.recipe.contrast_weight:
            return objective.Pair(street, None)
        if self.builders:
            return objective.Pair(
                street, self.example(shared.merged(stored, self._streets + first), rng)
            )
        return objective.Pair(street, shots.Example(*self._sources[first].fixed()))

    def _validate(self, params: Params) -> Report:
        model = self.model(params)
        samples = self.pasted(self.validation.spread(self.recipe.data.validation_frames))
        picture = model.predict(samples[0]().image).draw()
        return Report(evaluation.score(model, samples), {"anomalies": picture})


def _objects(recipe: Recipe) -> tuple[list[Photo], list[Photo]]:
    """For training, and for validation: val2017, or else every tenth of train2017."""
    root, least = files.absolute(recipe.outliers), recipe.pasting.least_side
    found = outliers.read(root, "train2017", least)
    if outliers.annotations(root, "val2017").is_file() and (root / "val2017").is_dir():
        return found, outliers.read(root, "val2017", least)
    if len(found) < 2:
        raise InputError(f"{root} has one usable image, and validation needs another.")
    return [own for index, own in enumerate(found) if index % 10], found[::10]


def dry_run(recipe: Recipe) -> cost.Cost:
    """Compiles the step for `recipe.mesh`. Without a segmenter, it is for the paper's."""
    cost.provide_devices(recipe.mesh)
    return cost.estimate(*nominal_step(recipe), recipe)


def nominal_step(recipe: Recipe) -> tuple[Loss, Callable[[str], bool], Params, objective.Pair]:
    """The loss, what it trains, the shapes of the parameters, and a blank group."""
    if recipe.segmenter:
        frozen = segmenter.model.Description.of(files.path(recipe.segmenter))
    else:
        papers = segmenter.load_recipe("segmenter")
        frozen = segmenter.model.Description(papers, list(CITYSCAPES.values()), "")
    network = DeepLab(frozen.recipe.model.at(recipe.image_size), len(frozen.classes))
    blank = shots.blank(network.spec.backbone, recipe)
    group = objective.Pair(blank, blank if recipe.contrast_weight else None)
    loss = functools.partial(objective.loss, recipe, network)
    return loss, branch.trains, abstract_params(frozen), group


prepare, train = Run.entry_points()
