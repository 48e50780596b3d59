"""Attribution models that divide each path's outcomes among its touches, independently of the other paths."""

from collections.abc import Callable

import numpy as np

from stream.columnar.jit import Array, Floats
from stream.models.attribution.paths import ChannelPaths

# The position model gives this share to the first touch and to the last, and divides the rest equally.
ENDPOINT_SHARE = 0.4


def _count_later_touches(paths: ChannelPaths) -> Array:
    counts: Array = paths.lengths[paths.path_indexes] - 1 - paths.positions
    return counts


def _compute_position_weights(paths: ChannelPaths) -> Array:
    is_endpoint = (paths.positions == 0) | (_count_later_touches(paths) == 0)
    interior_counts = np.maximum(paths.lengths - 2, 1)[paths.path_indexes]
    return np.where(is_endpoint, ENDPOINT_SHARE, (1 - 2 * ENDPOINT_SHARE) / interior_counts)


def _compute_shapley_weights(paths: ChannelPaths) -> Array:
    """Return 1 for the first touch of each channel in a path, and 0 for its repeats.

    A coalition's value is the outcomes of the paths that use only its channels. That game is a sum of one unanimity
    game per path, whose Shapley value is an equal split among the path's distinct channels. The result is therefore
    exact for any number of channels, without enumerating coalitions.
    """
    _, first_touches = np.unique(paths.path_indexes * len(paths.channels) + paths.touches, return_index=True)
    return np.bincount(first_touches, minlength=len(paths.touches))


# Each function returns a weight for every touch, relative to the other touches of its path.
WEIGHT_FUNCTIONS: dict[str, Callable[[ChannelPaths], Array]] = {
    "first": lambda paths: paths.positions == 0,
    "last": lambda paths: _count_later_touches(paths) == 0,
    "linear": lambda paths: np.ones(len(paths.touches)),
    "position": _compute_position_weights,
    # Paths have no timestamps, so one touch counts as one half-life. For events, the engine uses the actual times.
    "time-decay": lambda paths: 0.5 ** _count_later_touches(paths),
    "shapley": _compute_shapley_weights,
}


def compute_rule_based_credit(paths: ChannelPaths, model: str) -> Floats:
    """Return the credit by (channel, outcome) under `model`, which is a key of `WEIGHT_FUNCTIONS`."""
    weights = WEIGHT_FUNCTIONS[model](paths)
    shares = weights / np.bincount(paths.path_indexes, weights)[paths.path_indexes]
    credit = np.empty((len(paths.channels), paths.outcomes.shape[1]))
    for column, outcome in enumerate(paths.outcomes.T):
        credit[:, column] = np.bincount(paths.touches, outcome[paths.path_indexes] * shares, len(credit))
    return credit
