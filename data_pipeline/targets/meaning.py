"""Places in space with the teacher's feature that each should have, drawn by object.

Returns alone would teach that a place means whatever its pixel shows. So some places are hidden
ones: the ground under and behind things, and the space in their shadow.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from data_pipeline import geometry, padding, segments
from data_pipeline.frame import Views
from data_pipeline.geometry import Points
from data_pipeline.records import Example
from data_pipeline.targets import language
from data_pipeline.targets.pooling import Survey

# The shares of the places: on things, behind other things, on the ground by them, in their shadow.
_SHARES = 0.35, 0.1, 0.25, 0.05
# Of a range. Depths are worse on new frames than in training, and meaning must survive that.
_RANGE_NOISE = 0.06
_GROUND_METRES = -2.0, 8.0  # Along the ray: from the patch below a thing to far behind it.
_GROUND_NOISE = 0.2  # Metres by which the centre of a voxel may miss the ground.
_SHADOW_METRES, _SHADOW_FACTORS = 3.0, (1.2, 2.0)  # Beyond any error of a depth.


class Places(NamedTuple):
    points_in_ego: Float[np.ndarray, "rows 3"]
    features: Float[np.ndarray, "rows d"]
    on_surface: Bool[np.ndarray, "rows"]  # Whether the place is what its pixel shows.


def draw(
    keyframe: Example, usable: Bool[np.ndarray, "points"], count: int, rng: np.random.Generator
) -> Places:
    """At most `count` places about the `usable` returns, in random order.

    The keyframe holds the teacher's maps and a survey.
    """
    survey, maps = Survey(**keyframe["survey"]), language.CompressedMaps(**keyframe["targets"])
    points = geometry.transform(keyframe["ego_from_lidar"], keyframe["points"])
    pairs = language.pair(points, Views(*(keyframe[name] for name in Views._fields)))
    # Pooling is linear, so it can work on the few coefficients.
    codes = survey.pool(pairs.mean_by_point(language.read_maps(maps.codes, pairs), len(points)))
    covered = ~survey.standing & ~survey.clear & (survey.open_ground >= 0)
    codes[covered] = codes[survey.open_ground[covered]]
    rays = points - (origin := keyframe["ego_from_lidar"][:3, 3])

    usable = usable & survey.in_view
    things = usable & survey.standing & survey.clear
    pools = things, usable & ~survey.clear, things & (survey.open_ground >= 0), things
    on, behind, by, shading = (
        segments.by_object(survey.labels, among, int(share * count), rng)
        for among, share in zip(pools, _SHARES, strict=True)
    )
    anywhere = rng.permutation(np.flatnonzero(usable))[: count - int(sum(_SHARES) * count)]

    def along_ray(rows: Int[np.ndarray, "rows"], factor: ArrayLike, metres: ArrayLike) -> Points:
        return origin + rays[rows] * (factor + metres / np.linalg.norm(rays[rows], axis=1))[:, None]

    ground = along_ray(by, 1, rng.uniform(*_GROUND_METRES, len(by)))
    ground[:, 2] = survey.floor[by] + _GROUND_NOISE * rng.uniform(-1, 1, len(by))
    shadow = along_ray(shading, rng.uniform(*_SHADOW_FACTORS, len(shading)), _SHADOW_METRES)
    parts = (
        (along_ray(on, rng.lognormal(0, _RANGE_NOISE, len(on)), 0), codes[on]),
        (points[anywhere], codes[anywhere]),
        (points[behind], codes[behind]),
        (ground, codes[survey.open_ground[by]]),
        (shadow, 0 * codes[shading]),  # The frame's mean feature, which names nothing.
    )
    places, chosen = (np.concatenate(column) for column in zip(*parts, strict=True))
    on_surface = padding.pad(survey.clear[np.concatenate([on, anywhere])], (len(places),))
    order = rng.permutation(len(places))[:count]
    return Places(places[order], maps.expand(chosen[order]), on_surface[order])
