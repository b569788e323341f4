"""A POP-3D run: what it prepares, how it starts, and how it is validated."""

import functools
import logging
from collections.abc import Hashable, Iterator
from pathlib import Path

import jax
import numpy as np

from data_pipeline import damage, history, mixture
from data_pipeline.dataset import Split
from data_pipeline.errors import InputError
from data_pipeline.frame import Frame
from data_pipeline.keyframes import KeyframeBuilder
from data_pipeline.records import Builder, Records
from data_pipeline.sources import open_dataset
from data_pipeline.targets.stored import (
    FromLabels,
    FromTeacher,
    FromWrittenFeatures,
    Targets,
    language_rows,
)
from pop3d_jax import hosts
from pop3d_jax.backbones import cache, fpn
from pop3d_jax.backbones.canvas import Canvas
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.pop3d import evaluation, examples, fine_tuning, objective, stereo
from pop3d_jax.pop3d.description import Description
from pop3d_jax.pop3d.model import Model
from pop3d_jax.pop3d.network import PRETRAINED, Pop3D, pretrained
from pop3d_jax.pop3d.recipe import Recipe
from pop3d_jax.pop3d.scores import Scores
from pop3d_jax.teachers import image_teacher
from pop3d_jax.training import run as shared
from pop3d_jax.training import trainer
from pop3d_jax.training.description import origin
from pop3d_jax.training.monitor import Report

log = logging.getLogger(__name__)

_FRAMES_FOR_STATISTICS = 64


class Run(shared.Run[Frame, Model]):
    model_type = Model
    uses_kernel = True
    mixes_datasets = True

    def __init__(
        self,
        recipe: Recipe,
        data: shared.Data,
        workdir: str | Path,
        init_from: str | Path | None = None,
    ) -> None:
        paths = shared.listed(data)
        training, validation = zip(*(_splits(recipe, path) for path in paths), strict=True)
        used = [(*first, *second) for first, second in zip(training, validation, strict=True)]
        mixture.check_disjoint(list(zip(paths, used, strict=True)), hosts.share)
        self.training = [frame for split in training for frame in split]
        self.validation: dict[str, Split] = dict(zip(mixture.names(paths), validation, strict=True))
        self.recipe = recipe = recipe.for_frames(len(self.training))
        super().__init__(recipe, workdir, recipe.data.prepared)
        self.targets = _targets(recipe)
        self.network = Pop3D(recipe.model, self.targets.width)
        self.start = fine_tuning.load(init_from, recipe, self.targets) if init_from else None

    @functools.cached_property
    def description(self) -> Description:
        summary = f"{len(self.training)} frames, {self.fingerprint}"
        start = origin(self.start)
        return Description(self.recipe, self.targets.identity, self.targets.width, summary, start)

    @functools.cached_property
    def pretrained(self) -> Params:
        if self.start:
            return {name: own for name, own in self.start.params.items() if name in PRETRAINED}
        return pretrained(self.recipe.model)

    @functools.cached_property
    def builders(self) -> list[Builder[Frame]]:
        """That of the keyframes, and then those of what the network's frozen parts compute."""
        # Loaded first, so that a wrong weight file does not wait for the teacher to finish.
        spec, params = self.recipe.model, self.pretrained
        builders: list[Builder[Frame]] = [KeyframeBuilder(self.targets)]
        if self.recipe.data.cache_backbone:
            builders.append(cache.BackboneCache(spec.backbone, params["backbone"], self._canvas))
        if spec.matcher:
            builders.append(stereo.MatchCache(spec.backbone, params["matcher"], spec.canvas))
        return builders

    def kind(self, item: Frame) -> Hashable:
        canvas = self._canvas(item)
        return canvas.backbone.image_size, canvas.coverage is None

    def stages(self) -> Iterator[shared.Stage]:
        stored, start = self.prepared(), self.start
        task = trainer.Task(
            params=jax.device_get(start.params) if start else self._fresh_params(stored[0]),
            trains=self.network.trains,
            loss=functools.partial(objective.loss, self.recipe, self.network),
            validate=self._validate,
            **self.batching(stored, functools.partial(examples.make_example, self.recipe)),
        )
        yield task, self.recipe

    def scores(self, params: Params) -> dict[str, Scores]:
        model = self.model(params)
        return {name: evaluation.evaluate(model, split) for name, split in self.validation.items()}

    def _canvas(self, frame: Frame) -> Canvas:
        return self.recipe.model.canvas(frame.image_sizes)

    def _fresh_params(self, stored: Records) -> Params:
        recipe = self.recipe
        params = self.network.fresh_params(jax.random.key(recipe.seed))
        params |= self.pretrained
        if recipe.model.backbone.is_resnet:
            params["pyramid"] = fpn.load_weights(params["pyramid"], recipe.model.backbone.weights)
        if recipe.targets.standardise and recipe.model.language_head:
            params |= _language_statistics(stored)
        return params

    def _validate(self, params: Params) -> Report:
        model, report = self.model(params), Report({}, {})
        for name, split in self.validation.items():
            prefix = f"{name}/" if len(self.validation) > 1 else ""
            frames = split.spread(self.recipe.data.validation_frames)
            report.pictures[f"{prefix}occupancy"] = model.predict(frames[0]).draw()
            metrics = evaluation.evaluate(model, frames).metrics
            report.scores.update({prefix + key: value for key, value in metrics.items()})
        return report


def _splits(recipe: Recipe, path: str | Path) -> tuple[Split, Split]:
    """The usable training and validation frames of one dataset."""
    spec = recipe.data
    training, validation = open_dataset(path).training_splits(spec.train_split, spec.val_split)
    training, validation = (
        damage.screen(split, lidar=True, share=hosts.share)
        for split in (training.share_of_scenes(spec.share_of_scenes), validation)
    )
    for frame in (*training, *validation):
        recipe.model.check_cameras(len(frame.cameras), f"frame {frame.id}")
    log.info("Training: %s. Validation: %s.", training.summary(), validation.summary())
    return history.link(training), validation  # No other split's images may reach training.


def _targets(recipe: Recipe) -> Targets:
    if recipe.model.language_head is None:
        return FromLabels()
    if recipe.data.written_features:
        return FromWrittenFeatures(Path(recipe.data.written_features))
    return FromTeacher(image_teacher(recipe.teacher), recipe.data.storage)


def _language_statistics(stored: Records) -> Params:
    """The mean and spread of the teacher's features.

    Unit vectors with a large common part have a tiny squared error beside the occupancy losses.
    """
    rng = np.random.default_rng(0)
    rows = []
    for index in rng.permutation(len(stored))[:_FRAMES_FOR_STATISTICS]:
        keyframe = stored[index]
        everything = np.ones(len(keyframe["points"]), bool)
        rows.append(language_rows(keyframe, everything, 512, rng)[1])
    features = np.concatenate(rows, dtype=np.float32)
    if len(features) < 2:
        raise InputError("No LiDAR point projects into any image. Check the calibration.")
    scale = np.sqrt(features.var(axis=0).mean())
    return {"language_mean": features.mean(axis=0), "language_scale": np.asarray(scale)}


prepare, train = Run.entry_points()
