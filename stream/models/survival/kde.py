"""Gaussian kernel density estimation on log durations, from binned and weighted observations.

On a log scale the density has no mass at negative durations, and one bandwidth suits both seconds and weeks. Zero
durations have no logarithm, so they remain a point mass. The convolution uses an FFT, with reflection at the end
of the window.
"""

import numpy as np

from stream.columnar.jit import Array, Floats
from stream.engine.measures.time_bins import BINS_PER_DOUBLING, FULL_WINDOW_BIN
from stream.models.numeric import divide_or_zero

# Bin widths and bandwidths are on the natural logarithm of the duration.
BIN_WIDTH = np.log(2) / BINS_PER_DOUBLING
_LOG_BIN_COUNT = FULL_WINDOW_BIN - 1
_CANDIDATE_BANDWIDTHS = np.geomspace(BIN_WIDTH / 4, 1.0, 40)
_CIRCULAR_DISTANCES = (
    np.minimum(np.arange(2 * _LOG_BIN_COUNT), np.arange(2 * _LOG_BIN_COUNT, 0, -1)) * BIN_WIDTH
)


def smooth_masses(masses: Floats, bandwidths: Floats) -> Floats:
    """Return each row of `masses` smoothed with its element of `bandwidths`. Row totals are preserved."""
    spectrum = _compute_reflected_spectrum(masses) * np.fft.rfft(_build_gaussian_kernels(bandwidths)).real
    smoothed = np.fft.irfft(spectrum)[..., :_LOG_BIN_COUNT]
    # The FFT leaves rounding noise in bins that should be zero.
    return np.concatenate([masses[..., :1], np.where(smoothed > 1e-14, smoothed, 0)], axis=-1)


def select_bandwidths(masses: Floats, squared_weights: Floats) -> Floats:
    """Return a bandwidth for each row of `masses`, by least-squares cross-validation.

    `squared_weights` is each bin's sum of the squared masses of single observations.
    """
    kernels = _build_gaussian_kernels(_CANDIDATE_BANDWIDTHS)
    gains, power = np.fft.rfft(kernels).real, np.abs(_compute_reflected_spectrum(masses)) ** 2
    power[..., 1:-1] *= 2
    # Total weights of pairs of observations: each with itself, all pairs, and distinct pairs.
    self_weight = squared_weights[..., 1:].sum(axis=-1)[..., None]
    pair_weight = masses[..., 1:].sum(axis=-1)[..., None] ** 2
    # A single observation has no leave-one-out estimate, so it gets the smallest bandwidth.
    distinct_weight = np.where(pair_weight - self_weight > 1e-9 * pair_weight, pair_weight - self_weight, 0)
    squared_density = power @ (gains**2).T / (4 * _LOG_BIN_COUNT)
    pair_density = power @ gains.T / (4 * _LOG_BIN_COUNT)
    leave_one_out_density = divide_or_zero(pair_density - self_weight * kernels[:, 0], distinct_weight)
    scores = divide_or_zero(squared_density, pair_weight) - 2 * leave_one_out_density
    bandwidths: Floats = _CANDIDATE_BANDWIDTHS[np.where(distinct_weight > 0, scores, 0).argmin(axis=-1)]
    return bandwidths


def _build_gaussian_kernels(bandwidths: Floats) -> Floats:
    kernels: Floats = np.exp(-0.5 * np.minimum(_CIRCULAR_DISTANCES / bandwidths[..., None], 30) ** 2)
    kernels /= kernels.sum(axis=-1, keepdims=True)
    return kernels


def _compute_reflected_spectrum(masses: Floats) -> Array:
    return np.fft.rfft(np.concatenate([masses[..., 1:], masses[..., :0:-1]], axis=-1))
