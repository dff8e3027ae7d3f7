"""A palm's ROI, placed by the index–middle and ring–little finger valleys."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from bioveil.alignment import CROP_SIDE, Points, check_size, crop, enlarged, shrunk

Mask = NDArray[np.bool_]
_SEARCH_SIDE, _SMALLEST_PHOTO = 400, 100
_NOISE = 8  # grey levels
_LEAST_CONTRAST = 4  # whole hands have 13 or more, and the patches within an ROI about 2
# In distances between the two valleys: the ROI's side, and its centre's depth below them.
_SIDE, _DEPTH = 7 / 6, 0.85


class PalmCutter:
    """For one open hand, at any angle, on a plain background of another colour.

    Args:
        size: Side of the ROIs, which have the fingers' end at the top.
    """

    def __init__(self, size: int = 128) -> None:
        self.size = check_size(size)

    def __call__(self, photos: Sequence[Image.Image]) -> list[Image.Image | str]:
        """For each RGB photograph its ROI, or the reason that there is none."""
        return [self._cut(photo) for photo in photos]

    def unless_cropped(self, photo: Image.Image) -> Image.Image | str:
        """An ROI as it is, and any other photo's ROI, or the reason that there is none."""
        if _is_small_roi(photo):
            return photo
        roi = self._cut(photo)
        could_be_roi = photo.width == photo.height <= CROP_SIDE or _is_square_of_skin(photo)
        return photo if isinstance(roi, str) and could_be_roi else roi

    def _cut(self, photo: Image.Image) -> Image.Image | str:
        small = shrunk(photo, _SEARCH_SIDE)
        hand = _hand(np.asarray(small, float))
        if hand is None:
            return "no hand stands out from a plain background"
        valleys = _outer_valleys(hand)
        if valleys is None:
            return "three valleys between spread fingers were not found"
        wanted = 0.5 + (np.array([-0.5, 0.5]) - 1j * _DEPTH) / _SIDE + 0.5j
        points = enlarged(valleys, small, photo)
        return crop(photo, points, wanted * self.size - 0.5 - 0.5j, self.size)


def are_whole_hands(images: Sequence[Image.Image]) -> bool:
    """Whether spread fingers are found in at least half of a set's few sampled RGB images."""
    rois = PalmCutter()([image for image in images if not _is_small_roi(image)])
    whole = sum(isinstance(roi, Image.Image) for roi in rois)
    return whole > 0 and 2 * whole >= len(images)


def _is_small_roi(image: Image.Image) -> bool:
    side = max(image.size)
    return side < _SMALLEST_PHOTO or (side <= CROP_SIDE and _is_square_of_skin(image))


def _is_square_of_skin(image: Image.Image) -> bool:
    """Whether its rim has about the colour of its middle. A lamp dims an ROI's rim by up to 0.3."""
    rgb = np.asarray(image.resize((32, 32), Image.Resampling.BOX), float)
    rim, middle = _rim_colour(rgb), np.median(rgb[10:22, 10:22], (0, 1))
    alike = math.dist(rim, middle) <= 0.32 * max(math.hypot(*rim), math.hypot(*middle))
    return alike and image.width == image.height


def _rim_colour(rgb: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.median(np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]), 0))


def _hand(rgb: NDArray[np.float64]) -> Mask | None:
    """The largest region that Otsu's threshold sets apart from the colour of the photo's rim."""
    smooth = ndimage.gaussian_filter(rgb, (1, 1, 0))
    # The logarithm lifts the fingers, which a lamp aimed at the palm leaves dim.
    levels = np.log(_NOISE + np.linalg.norm(smooth - _rim_colour(smooth), axis=2))
    counts, edges = np.histogram(levels, 128)
    share, mass = np.cumsum(counts)[:-1] / levels.size, np.cumsum(counts * edges[:-1]) / levels.size
    between = (mass[-1] * share - mass[:-1]) ** 2 / np.maximum(share * (1 - share), 1e-9)
    regions, _ = ndimage.label(levels > edges[1 + between.argmax()])
    largest = np.bincount(regions.ravel(), minlength=2)[1:].argmax() + 1
    hand = np.asarray(ndimage.binary_fill_holes(regions == largest))
    if not 0.03 < hand.mean() < 0.9:
        return None
    # How far the hand's colour lies from the rim's, in units of the background's own spread.
    distances = np.linalg.norm(rgb - _rim_colour(rgb), axis=2)
    contrast = np.median(distances[hand]) / (3 + np.percentile(distances[~hand], 75))
    return hand if contrast >= _LEAST_CONTRAST else None


def _outer_valleys(hand: Mask) -> Points | None:
    """Left and then right, as seen with the fingers up."""
    margin = max(hand.shape) // 3
    hand = np.pad(hand, margin)
    inside = ndimage.distance_transform_edt(hand)
    row, column = np.unravel_index(inside.argmax(), inside.shape)
    centre, radius = complex(column, row), inside.max()
    # A gap between fingers is background well beyond the reach of a disc half as wide as the palm.
    free = ndimage.distance_transform_edt(~hand) > radius / 2
    beyond = ndimage.distance_transform_edt(~free) - radius / 2
    gaps, _ = ndimage.label(~hand & (beyond > 0))
    bottoms = []
    for gap in np.unique(gaps[~hand & (beyond > 0.1 * radius)]):
        rows, columns = np.nonzero(gaps == gap)
        points = columns + 1j * rows - centre
        bottoms.append(points[abs(points) <= abs(points).min() + 1].mean())
    if len(bottoms) < 3:
        return None
    around = np.array(sorted(bottoms, key=np.angle))
    triples = np.stack([around, np.roll(around, -1), np.roll(around, -2)], 1)
    # The thumb's valley lies further from its neighbour than the fingers' do from theirs.
    steps = abs(np.diff(triples))
    best = steps.sum(1).argmin()
    even = steps[best].max() < 2 * steps[best].min()
    if not even or not 0.5 < abs(triples[best, 2] - triples[best, 0]) / radius < 1.8:
        return None
    return np.asarray(triples[best, ::2] + centre - margin * (1 + 1j))
