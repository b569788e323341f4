"""A trained network with its preprocessing and its teacher's words: load, predict, export."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from data_pipeline import files, geometry, loader
from data_pipeline.errors import InputError
from data_pipeline.frame import Frame, resize_images
from pop3d_jax.backbones.pretrained import Checkpoint, Params
from pop3d_jax.pop3d.description import MODEL_FILE, RUN_FILE, Description
from pop3d_jax.pop3d.lifted import LiftedTeacher
from pop3d_jax.pop3d.network import Pop3D, Scene
from pop3d_jax.pop3d.planes import Rig
from pop3d_jax.pop3d.prediction import Prediction, Predictor
from pop3d_jax.pop3d.recipe import load_recipe
from pop3d_jax.teachers import QueryScorer, TextEncoder
from pop3d_jax.training import checkpoints

_POINTS_AT_ONCE = 8192


class Model:
    """Predicts from images and calibration alone. The text model loads with the first query."""

    needs_lidar = False

    def __init__(self, description: Description, params: Params) -> None:
        self.description, self.params = description, params
        self.network = Pop3D(description.recipe.model, description.features)

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        """Opens an exported model, or the newest checkpoint of a run."""
        folder = Path(folder)
        if (folder / RUN_FILE).is_file():
            description = Description.read(folder / RUN_FILE)
            weights = checkpoints.latest_params(folder)
        elif (folder / MODEL_FILE).is_file():
            description, weights = Description.read(folder / MODEL_FILE), folder / "params"
        else:
            raise InputError(f"{folder} is neither an exported model nor a run folder.")
        abstract = Pop3D(description.recipe.model, description.features).abstract_params()
        return cls(description, checkpoints.load_params(weights, abstract))

    def export(self, folder: str | Path) -> None:
        """Writes a folder that needs neither the run nor the data. It never overwrites."""
        folder = Path(folder)
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder} already exists. Remove it, or export to a new folder.")
        with files.atomically(folder) as scratch:
            self.description.write(scratch / MODEL_FILE)
            checkpoints.save_params(scratch / "params", self.params)

    @functools.cached_property
    def scorer(self) -> QueryScorer:
        recipe = self.description.recipe
        checkpoint = Checkpoint.find(recipe.teacher.name)
        if checkpoint.fingerprint != (expected := self.description.teacher["model"]["weights"]):
            raise InputError(
                f"The weights of {checkpoint.name} ({checkpoint.fingerprint}) are not those that "
                f"taught this model ({expected}), so its words would mean something else. "
                "Restore that checkpoint."
            )
        return QueryScorer(TextEncoder(checkpoint), recipe.queries)

    def predict(self, frame: Frame) -> Prediction:
        spec = self.network.spec
        ego_from_grid = frame.ego_from_grid(spec.grid)
        ego_from_voxel = ego_from_grid @ spec.grid.metres_from_voxel
        images = resize_images(frame.read_images(), spec.backbone.image_size)
        rig = spec.rig(frame.image_from_ego @ ego_from_grid)
        scene, occupancy = _encode(self.network, self.params, images, rig)

        def features_at(points: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "points d"]:
            inside = spec.grid.clamp(geometry.transform(np.linalg.inv(ego_from_grid), points))
            return self._language_at(scene, spec.grid.coordinates(inside))

        centres = geometry.transform(ego_from_grid, spec.grid.centres())
        return Prediction(self, frame, np.asarray(occupancy), ego_from_voxel, features_at, centres)

    def _language_at(
        self, scene: Scene, coordinates: Float[np.ndarray, "points 3"]
    ) -> Float[np.ndarray, "points d"]:
        """In pieces of one size, so that no number of points compiles anew."""
        rows = loader.round_up(len(coordinates), _POINTS_AT_ONCE)
        pieces = loader.pad(coordinates.astype(np.float32), (rows,)).reshape(-1, _POINTS_AT_ONCE, 3)
        features = [_language(self.network, self.params, scene, piece) for piece in pieces]
        return np.concatenate(features)[: len(coordinates)]


def load(model: str | Path) -> Predictor:
    """Opens an exported folder, a run folder, or "teacher:PRESET"."""
    if str(model).startswith("teacher:"):
        return LiftedTeacher(load_recipe(str(model).removeprefix("teacher:")))
    return Model.load(model)


@functools.partial(jax.jit, static_argnums=0)
def _encode(
    network: Pop3D, params: Params, images: UInt8[Array, "cameras h w 3"], rig: Rig
) -> tuple[Scene, Float[Array, "x y z"]]:
    model: Any = network.bind({"params": params})
    scene = model.encode(model.backbone_maps(images), rig)
    return scene, jax.nn.softmax(model.occupancy(model.voxel_features(scene)))[..., 1]


@functools.partial(jax.jit, static_argnums=0)
def _language(
    network: Pop3D, params: Params, scene: Scene, points: Float[Array, "points 3"]
) -> Float[Array, "points d"]:
    model: Any = network.bind({"params": params})
    return model.language(model.point_features(scene, points))
