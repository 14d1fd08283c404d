"""A constant-velocity Kalman filter for boxes, in continuous time so that frames may be unevenly spaced."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]

# The coordinates are center x, center y, width and height. Noise is in units of the box's size, so that it depends on
# neither the resolution nor the object's distance.
MEASUREMENT_STD = np.array([0.1, 0.1, 0.15, 0.15])
POSITION_NOISE_STD = np.array([0.2, 0.2, 0.2, 0.2])  # of a random walk after one second, such as camera shake
VELOCITY_NOISE_STD = np.array([0.5, 0.5, 0.1, 0.1])  # of the change in velocity after one second
INITIAL_VELOCITY_STD = np.array([3.0, 3.0, 0.5, 0.5])  # per second
MIN_BOX_SIZE = 1e-3


class BoxFilters:
    """One filter per track. The four coordinates are independent, so each has a 2 × 2 covariance matrix."""

    def __init__(self) -> None:
        # (5, N, 4): position, velocity, position variance, position-velocity covariance, velocity variance
        self._state = np.zeros((5, 0, 4))

    @property
    def boxes(self) -> Floats:
        """(N, 4): the current estimates, as x1, y1, x2, y2."""
        centers, sizes = np.hsplit(self._state[0], 2)
        return np.hstack([centers - sizes / 2, centers + sizes / 2])

    def add_boxes(self, boxes: Floats) -> None:
        """Append a filter for each of (K, 4) `boxes`, with unknown velocity."""
        state = np.zeros((5, len(boxes), 4))
        state[0] = _to_coordinates(boxes)
        state[2] = MEASUREMENT_STD**2
        state[4] = INITIAL_VELOCITY_STD**2
        self._state = np.concatenate([self._state, state], axis=1)

    def keep_filters(self, keep_mask: NDArray[np.bool_]) -> None:
        """Delete the filters where (N,) `keep_mask` is false."""
        self._state = self._state[:, keep_mask]

    def predict_boxes(self, seconds: float) -> None:
        """Advance all filters by `seconds`."""
        position, velocity, position_variance, covariance, velocity_variance = self._state
        min_sizes = position[:, 2:] / 2  # A shrinking box must not reach a negative size.
        position += velocity * seconds
        position[:, 2:] = np.maximum(position[:, 2:], min_sizes).clip(min=MIN_BOX_SIZE)
        noise_density = VELOCITY_NOISE_STD**2
        position_variance += 2 * covariance * seconds + velocity_variance * seconds**2
        position_variance += POSITION_NOISE_STD**2 * seconds + noise_density * seconds**3 / 3
        covariance += velocity_variance * seconds + noise_density * seconds**2 / 2
        velocity_variance += noise_density * seconds

    def correct_boxes(self, indices: NDArray[np.intp], boxes: Floats) -> None:
        """Update the filters at `indices` with their measured (K, 4) `boxes`."""
        state = self._state[:, indices]
        position, velocity, position_variance, covariance, velocity_variance = state
        innovation = _to_coordinates(boxes) - position
        innovation_variance = position_variance + MEASUREMENT_STD**2
        position_gain = position_variance / innovation_variance
        velocity_gain = covariance / innovation_variance
        position += position_gain * innovation
        velocity += velocity_gain * innovation
        velocity_variance -= velocity_gain * covariance
        covariance *= 1 - position_gain
        position_variance *= 1 - position_gain
        self._state[:, indices] = state

    def compute_distances(self, boxes: Floats) -> tuple[Floats, Floats]:
        """Return the two terms of the negative log-likelihood, times 2, that each filter gives to (K, 4) `boxes`.

        They are the (N, K) squared Mahalanobis distances, and the (N, 1) log-determinants of the innovation
        covariances, relative to that of a filter with no uncertainty.
        """
        position, _, position_variance, _, _ = self._state
        variances = position_variance + MEASUREMENT_STD**2
        coordinates = _to_coordinates(boxes)
        distances = np.zeros((len(position), len(boxes)))
        for center_axis, size_axis in ((0, 2), (1, 3)):
            predicted_sizes = position[:, size_axis, None]
            sizes = coordinates[:, size_axis]
            offsets = coordinates[:, center_axis] - position[:, center_axis, None]
            distances += offsets**2 / (sizes * predicted_sizes * variances[:, center_axis, None])
            distances += (np.log(sizes) - np.log(predicted_sizes)) ** 2 / variances[:, size_axis, None]
        return distances, np.log(variances / MEASUREMENT_STD**2).sum(1, keepdims=True)


def _to_coordinates(boxes: Floats) -> Floats:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clip(min=MIN_BOX_SIZE)])
