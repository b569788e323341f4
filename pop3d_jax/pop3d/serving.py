"""The network as one serialised StableHLO function, which runs without this package."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from data_pipeline.errors import InputError
from data_pipeline.geometry import MIN_DEPTH
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.ops import projection
from pop3d_jax.ops.deformable_attention import choice
from pop3d_jax.pop3d.network import Pop3D
from pop3d_jax.pop3d.planes import Plane, Rig

FILE = "model.stablehlo"


def serialise(network: Pop3D, params: Params, cameras: int) -> bytes:
    """Holds the weights, and works for any calibration. docs/formats.md has its signature."""
    spec = network.spec
    if cameras < 1 or spec.encoder.camera_embeddings not in (0, cameras):
        raise InputError(f"This model cannot take {cameras} cameras.")

    def predict(
        images: Float[Array, "cameras h w 3"], image_from_grid: Float[Array, "cameras 3 4"]
    ) -> tuple[Float[Array, "x y z"], Float[Array, "x y z d"]]:
        padded = image_from_grid * spec.padded_from_image[:, None]
        rig = Rig(padded, tuple(_seen(plane, padded) for plane in spec.planes))
        with network.running(params) as model:
            features = model.voxel_features(model.encode(images, rig))
            return model.occupied(features), model.language(features)

    shapes = (cameras, *spec.backbone.image_size, 3), (cameras, 3, 4)
    with choice.portable_only():
        exported = jax.export.export(jax.jit(predict), platforms=("cpu", "cuda", "tpu"))(
            *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
        )
    return bytes(exported.serialize())


def _seen(plane: Plane, image_from_grid: Float[Array, "cameras 3 4"]) -> Array:
    """`Plane.seen_queries` on the device, with room for every query."""
    uv, depth = jax.vmap(projection.project, (0, None))(image_from_grid, jnp.float32(plane.anchors))
    seen = jnp.any((depth > MIN_DEPTH) & jnp.all((uv > 0) & (uv < 1), axis=-1), axis=-1)
    return jnp.sort(jnp.where(seen, jnp.arange(plane.size), -1), descending=True)
