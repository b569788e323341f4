"""Cleans a teacher's features at the returns of a sweep, by what the sweep says of their shapes.

A patch that shows a person is a person all over. Read directly, the wall behind and the road
beside would be that person too.
"""

from collections.abc import Callable

import numpy as np
import scipy.ndimage
import scipy.sparse
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from data_pipeline import segments
from data_pipeline.frame import Frame
from data_pipeline.targets import language

# With the cluster's mean alone, a barrier that touches a fence would take the fence's meaning.
_SHARE_OF_CLUSTER = 0.5
# One thing may reach this factor, and these metres, beyond its nearest return in a patch.
_DEPTH_FACTOR, _DEPTH_METRES = 1.15, 1.0
_LONGEST_METRES = 1e4  # More than any two returns lie apart.


def in_view(
    frame: Frame,
    read: Callable[[Float[np.ndarray, "points 3"]], Float[np.ndarray, "points d"]],
    patches: tuple[int, int],
) -> tuple[Float[np.ndarray, "returns 3"], Float[np.ndarray, "returns d"]]:
    """The returns that some camera has in view, and their pooled features.

    `read` gives the features where points project, in maps with `patches` rows and columns.
    """
    points = frame.points_in_ego()
    labels, pairs = segments.of(points).labels, language.pair(points, frame.read_views())
    eyes = np.array([camera.ego_from_camera[:3, 3] for camera in frame.cameras])
    distances = np.linalg.norm(points[pairs.point] - eyes[pairs.camera], axis=1)
    standing = labels[pairs.point] > segments.GROUND
    seen = np.unique(pairs.point)
    clear = pairs.point[_unobstructed(distances, standing, pairs, (len(eyes), *patches))]
    return points[seen], _pool(points[seen], labels[seen], np.isin(seen, clear), read(points[seen]))


def _unobstructed(
    distances: Float[np.ndarray, "pairs"],
    standing: Bool[np.ndarray, "pairs"],
    pairs: language.Pairs,
    patches: tuple[int, int, int],
) -> Bool[np.ndarray, "pairs"]:
    """Which sightings show their own surface, in maps of `patches`: cameras, rows and columns.

    A standing return must be on the nearest thing in its patch and those beside it. The ground
    must have no thing there, except well behind it.
    """
    patch = pairs.camera, *(pairs.uv[:, ::-1] * patches[1:]).astype(int).T
    nearest = np.full(patches, np.inf)
    np.minimum.at(nearest, patch, np.where(standing, distances, np.inf))
    thing = scipy.ndimage.minimum_filter1d(nearest, 3)[patch]
    nearer, further = np.where(standing, (thing, distances), (distances, thing))
    return (further < _DEPTH_FACTOR * nearer + _DEPTH_METRES) == standing


def _pool(
    points: Float[np.ndarray, "points 3"],
    labels: Int[np.ndarray, "points"],
    clear: Bool[np.ndarray, "points"],
    features: Float[np.ndarray, "points d"],
) -> Float[np.ndarray, "points d"]:
    """Mixes each `clear` return with its cluster's mean. Any other copies the nearest clear one.

    It looks first in its own segment, then among all standing things.
    """
    if not clear.any():
        return features
    members = np.flatnonzero(clear & (labels > segments.GROUND))
    _, cluster, sizes = np.unique(labels[members], return_inverse=True, return_counts=True)
    shape = len(sizes), len(points)
    means = scipy.sparse.csr_array((1 / sizes[cluster], (cluster, members)), shape, "f4") @ features
    mixed = features.copy()
    mixed[members] += _SHARE_OF_CLUSTER * (means[cluster] - features[members])

    donors = np.arange(len(points))
    for keys in (labels > segments.GROUND, labels):
        # A fourth axis puts returns with different keys out of each other's reach.
        places = np.column_stack([points, 2 * _LONGEST_METRES * keys])
        distance, index = KDTree(places[clear]).query(
            places[~clear], distance_upper_bound=_LONGEST_METRES
        )
        found = np.isfinite(distance)
        donors[np.flatnonzero(~clear)[found]] = np.flatnonzero(clear)[index[found]]
    return mixed[donors]
