"""A run from start to finish: prepare what is missing, train, and score."""

import contextlib
import functools
import hashlib
import logging
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from data_pipeline import damage, files, history, loader
from data_pipeline.dataset import Part, Split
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
from pop3d_jax import hosts, sharding
from pop3d_jax.backbones import cache, fpn
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.ops.deformable_attention import choice
from pop3d_jax.pop3d import evaluation, examples, fine_tuning, objective, stereo
from pop3d_jax.pop3d.description import RUN_FILE, Description
from pop3d_jax.pop3d.model import Model
from pop3d_jax.pop3d.network import PRETRAINED, Pop3D, pretrained
from pop3d_jax.pop3d.recipe import Recipe
from pop3d_jax.teachers import image_teacher
from pop3d_jax.training import checkpoints, lock, trainer
from pop3d_jax.training.monitor import Report

log = logging.getLogger(__name__)

_FRAMES_FOR_STATISTICS = 64


def prepare(
    recipe: Recipe, data: str | Path, workdir: str | Path, part: Part | None = None
) -> None:
    """Runs the teacher, the matcher and any cached backbone on the frames that still need it.

    Each host takes a part of them. So does each job of an array, which names its `part`.
    """
    run = Run(recipe, data, workdir)
    if part:
        frames = part.of(run.training)
        for builder in run.builders:
            own = dict(zip(builder.keys(frames), frames, strict=True))
            builder.build(run.prepared_folder, own, len(run.training))
    count = len(frames) if part else len(run.prepared()[0])
    log.info("%d keyframes are ready in %s.", count, run.prepared_folder)


def train(
    recipe: Recipe,
    data: str | Path,
    workdir: str | Path,
    *,
    init_from: str | Path | None = None,
    profile: bool = False,
) -> Model:
    """Prepares what is missing, resumes what exists, and writes `scores.json` into `workdir`.

    `init_from` is an exported model or another run, whose weights replace the random ones.
    """
    sharding.training_mesh(recipe.mesh, recipe.batch_size)  # Refuses a wrong one early.
    run = Run(recipe, data, workdir, init_from)
    with contextlib.ExitStack() as stack:
        if hosts.is_first():
            stack.enter_context(lock.exclusive(run.workdir))
        # All hosts must compile one program. This also holds them until the first has the folder.
        if len(set(hosts.gather(choice.fused_platform()))) > 1:
            log.warning("Some hosts lack the fused attention kernel, so all use the portable form.")
            stack.enter_context(choice.portable_only())
        run.claim_folder()
        params = trainer.train(run.task(), recipe, run.workdir, profile=profile)
        model = Model(run.description, params)
        scores = evaluation.evaluate(model, run.validation)
        if hosts.is_first():
            scores.save(run.workdir / "scores.json")
    log.info("%s", scores)
    return model


class Run:
    """A recipe applied to a dataset. Each costly part is built when first needed."""

    def __init__(
        self,
        recipe: Recipe,
        data: str | Path,
        workdir: str | Path,
        init_from: str | Path | None = None,
    ) -> None:
        self.recipe, self.workdir = recipe, files.path(workdir)
        self.prepared_folder = files.path(recipe.data.prepared or self.workdir / "prepared")
        training, validation = open_dataset(data).training_splits(
            recipe.data.train_split, recipe.data.val_split
        )
        self.training, self.validation = (
            damage.screen(split, lidar=True, share=hosts.share)
            for split in (training.share_of_scenes(recipe.data.share_of_scenes), validation)
        )
        self.training = history.link(self.training)  # No other split's images may reach it.
        for frame in (*self.training, *self.validation):
            recipe.model.check_cameras(len(frame.cameras), f"frame {frame.id}")
        log.info(
            "Training: %s. Validation: %s.", self.training.summary(), self.validation.summary()
        )
        self.targets = _targets(recipe)
        self.network = Pop3D(recipe.model, self.targets.width)
        self.start = fine_tuning.load(init_from, recipe, self.targets) if init_from else None

    @functools.cached_property
    def description(self) -> Description:
        frames = hashlib.sha256("".join(map("".join, self.keys)).encode())
        summary = f"{len(self.training)} frames, {frames.hexdigest()[:12]}"
        start = self.start.fingerprint if self.start else "scratch"
        return Description(self.recipe, self.targets.identity, self.targets.width, summary, start)

    def claim_folder(self) -> None:
        """Records what is trained here, unless that would continue a different run."""
        path = self.workdir / RUN_FILE
        if steps := checkpoints.steps(self.workdir):
            conflicts = self.description.conflicts(Description.read(path))
            if steps[0] > self.recipe.steps:
                conflicts.append(f"it is at step {steps[0]}, past steps={self.recipe.steps}")
            if conflicts:
                raise InputError(
                    f"{self.workdir} holds another run: {'; '.join(conflicts)}. "
                    "Restore those settings, or use a new folder."
                )
        if hosts.is_first():
            self.description.write(path)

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
            builders.append(cache.BackboneCache(spec.backbone, params["backbone"]))
        if spec.matcher:
            builders.append(stereo.MatchCache(spec.backbone, params["matcher"]))
        return builders

    @functools.cached_property
    def keys(self) -> list[list[str]]:
        """Each builder's key for each training frame. A host reads only its own frames' files."""
        return [hosts.share(builder.keys, self.training) for builder in self.builders]

    def prepared(self) -> list[Records]:
        """Builds this host's share of what is missing, and waits for the other hosts' shares."""
        part, folder = hosts.own_part(), self.prepared_folder
        both = list(zip(self.builders, self.keys, strict=True))
        for builder, keys in both:
            own = list(zip(keys, self.training, strict=True))[part.number :: part.total]
            builder.build(folder, dict(own), len(keys))
        return [builder.open(folder, keys, wait=part.total > 1) for builder, keys in both]

    def task(self) -> trainer.Task:
        recipe, (stored, *cached) = self.recipe, self.prepared()
        order = {"batch_size": recipe.batch_size, "seed": recipe.seed}

        def example(index: int, rng: np.random.Generator) -> examples.Example:
            keyframe = functools.reduce(operator.or_, (each[index] for each in (stored, *cached)))
            return examples.make_example(recipe, keyframe, rng)

        def batches(first: int, rows: Sequence[int]) -> Iterator[examples.Example]:
            return loader.batches(len(stored), example, first_step=first, rows=rows, **order)

        def names(step: int) -> list[str]:
            return [self.training[i].id for i in loader.indices(len(stored), step, **order)]

        return trainer.Task(
            params=jax.device_get(self.start.params) if self.start else self._fresh_params(stored),
            trains=self.network.trains,
            loss=functools.partial(objective.loss, recipe, self.network),
            batches=batches,
            names=names,
            validate=self._validate,
        )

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
        model = Model(self.description, params)
        frames = _spread(self.validation, self.recipe.data.validation_frames)
        picture = model.predict(frames[0]).draw()
        return Report(evaluation.evaluate(model, frames).metrics, {"occupancy": picture})


def _targets(recipe: Recipe) -> Targets:
    if recipe.model.language_head is None:
        return FromLabels()
    if recipe.data.written_features:
        return FromWrittenFeatures(Path(recipe.data.written_features))
    return FromTeacher(image_teacher(recipe.teacher), recipe.data.storage)


def _spread(split: Split, count: int) -> Split:
    """At most `count` frames, from all over the split."""
    return split[:: -(-len(split) // count)]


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
