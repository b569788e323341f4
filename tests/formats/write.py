"""python -m tests.formats.write FOLDER: stores a tiny run, export and index in the current formats.

Run it once for each new format version. The data is simulated, and the weights are a short
pattern, repeated so that they compress.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from data_pipeline import keyframes, upright
from data_pipeline.images import decode_image
from data_pipeline.sources import open_dataset, street
from data_pipeline.targets import birds_eye
from data_pipeline.targets.stored import FromTeacher, StorageSpec
from pop3d_jax import gitnet, pop3d
from pop3d_jax.gitnet.examples import make_example
from pop3d_jax.pop3d import stereo
from pop3d_jax.pop3d.description import Description
from pop3d_jax.pop3d.network import Inputs, Pop3D
from pop3d_jax.pop3d.search import index, sites
from pop3d_jax.training import checkpoints, optimiser, step
from pop3d_jax.training.description import RUN_FILE
from tests import tiny


def pattern(like):
    values = np.linspace(0.2, 1, 7)
    if like.ndim > 1:
        values = np.random.default_rng(like.size).normal(size=61) * like.shape[-1] / like.size
    return np.resize(values, like.shape).astype(np.float32)


def answers(model, keyframe):
    """What the network makes of a stored keyframe."""
    spec = model.network.spec
    images = spec.backbone.resize(map(decode_image, keyframe["images"]))
    inputs = Inputs(images, spec.rig(keyframe["image_from_ego"]), keyframe["matches"])
    points = np.float32([[3, 4, 1], [9.5, 2, 2]])
    return jax.jit(model.network.apply)({"params": model.params}, inputs, points)._asdict()


def gitnet_answers(model, view):
    example = make_example(model.description.recipe, 2, view, np.random.default_rng(0))
    inputs = jax.tree.map(lambda array: array[None], example.inputs)
    logits = jax.jit(model.network.run)(model.params, inputs).logits
    return {"logits": logits[0, ::9, ::9], "labels": example.labels.pack()[::9, ::9]}


def write_gitnet(folder, frame):
    recipe = gitnet.load_recipe("gitnet_cpu", tiny.gitnet_overrides(Path("tiny")))
    description = gitnet.model.Description(recipe, ["walkway", "car"], ["CAM_FRONT"], "1 image")
    like = description.abstract_params()
    model = gitnet.Model(description, jax.tree.map(lambda x: pattern(x).astype(x.dtype), like))
    model.export(folder / "model")
    builder = birds_eye.ViewBuilder(birds_eye.Labeller(model.classes), (32, 64), "bicubic")
    view = builder.prepare(folder / "prepared", upright.views([frame])[:1])[0]
    np.savez(folder / "answers.npz", **gitnet_answers(model, view))


def main(folder):
    recipe, teacher = pop3d.load_recipe("cpu", tiny.overrides(Path("tiny"))), tiny.ColourTeacher()
    description = Description(recipe, teacher.identity, teacher.features, "1 frame")
    network = Pop3D(recipe.model, teacher.features)
    params = jax.tree.map(pattern, network.abstract_params())

    with tempfile.TemporaryDirectory() as scratch:
        street.write_drives(Path(scratch, "s"), drives=2, frames_per_drive=2, image_size=(16, 32))
        frame = open_dataset(Path(scratch, "s")).frames[1]
        write_gitnet(folder / "gitnet", frame)
        np.fromfile(frame.lidar.points, "f4").reshape(-1, 5)[::150].tofile(frame.lidar.points)
        for form in ("maps", "rows"):
            builder = keyframes.KeyframeBuilder(FromTeacher(teacher, StorageSpec(form)))
            keyframe = builder.prepare(folder / "run/prepared", [frame])[0]
        matcher = stereo.MatchCache(recipe.model.backbone, params["matcher"])
        keyframe |= matcher.prepare(folder / "run/prepared", [frame])[0]

    entry = sites.Sites(np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), np.eye(3, dtype="f4"))
    index.write(folder / "index.safetensors", entry)

    adamw = optimiser.create(recipe.optimiser, recipe.steps)
    state = jax.device_get(step.State(params, adamw.init(step.trainable(params, network.trains))))
    description.write(folder / "run" / RUN_FILE)
    checkpoints.write(folder / "run/checkpoints/2", state._asdict())
    model = pop3d.Model(description, params)
    model.export(folder / "model")
    np.savez(folder / "answers.npz", **answers(model, keyframe))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
