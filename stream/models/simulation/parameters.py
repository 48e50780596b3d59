"""Build the sampler's parameters from a fitted model, and apply a scenario's changes to them."""

from collections.abc import Iterable

import numpy as np

from stream.columnar.jit import Array, Floats, Ints
from stream.config.funnel import normalize_step_name
from stream.engine.measures.step_durations import ADVANCED, EXITED
from stream.errors import SettingError
from stream.models.funnel_model import FunnelModel
from stream.models.numeric import EPSILON, compute_prefix_sums, divide_or_zero
from stream.models.simulation.sampler import SimulationParameters
from stream.models.simulation.scenario import Scenario
from stream.models.survival.distributions import POOLED_SEGMENT

_MAX_LISTED_NAMES = 20


def build_simulation_parameters(model: FunnelModel, segments: Ints, weights: Floats) -> SimulationParameters:
    """Return the parameters of `model` for a population of `segments`, in proportion to `weights`."""
    incidence = compute_prefix_sums(model.distributions.compute_masses(segments))
    cdfs = divide_or_zero(incidence, incidence[..., -1:])
    # An outcome that was never observed still needs a valid CDF, because a what-if may give it a positive rate.
    cdfs[..., 1:] += incidence[..., -1:] == 0
    rates = np.ascontiguousarray(model.distributions.rates[..., segments])
    return SimulationParameters(
        weights / weights.sum(), rates, np.ones(len(model.fits)), cdfs.astype(np.float32)
    )


def select_segments(model: FunnelModel, where: dict[str, tuple[str, ...]]) -> Ints:
    """Return the indexes of the non-empty segments that match `where`. Raise `SettingError` if there are none."""
    is_selected = model.waits[0] > 0
    for dimension, values in where.items():
        is_selected &= np.any([_match_segments(model, dimension, value) for value in values], axis=0)
    if not is_selected.any():
        raise SettingError(f"no users match all of the `where` filters on {_format_names(where)}; remove one")
    return np.flatnonzero(is_selected)


def apply_scenario(
    baseline: SimulationParameters, model: FunnelModel, segments: Ints, scenario: Scenario
) -> SimulationParameters:
    """Return `baseline` with the rates, speeds and mix of `scenario`. Raise `SettingError` if one is invalid."""
    advance_rates = apply_rate_changes(baseline.rates[ADVANCED], model, scenario)
    # Among users who do not advance, the share that exits is unchanged.
    exit_shares = np.minimum(baseline.rates[EXITED] / np.maximum(1 - baseline.rates[ADVANCED], EPSILON), 1)
    exit_rates = (1 - advance_rates) * exit_shares
    speeds = baseline.speeds.copy()
    for step_name, speed in scenario.speeds.items():
        speeds[_find_source_steps(model, step_name)] = speed
    shares = baseline.shares
    for dimension, target_shares in scenario.mix.items():
        masks = {value: _match_segments(model, dimension, value)[segments] for value in target_shares}
        shares = _reweight_shares(shares, masks, target_shares)
    return SimulationParameters(shares, np.stack([advance_rates, exit_rates]), speeds, baseline.duration_cdfs)


def apply_rate_changes(rates: Floats, model: FunnelModel, scenario: Scenario) -> Floats:
    """Return `rates`, which is by (..., step, segment), with `scenario.rates` and `scenario.rate_factors` applied."""
    rates = rates.copy()
    for step_name, rate in scenario.rates.items():
        rates[..., _find_source_steps(model, step_name), :] = rate
    for step_name, factor in scenario.rate_factors.items():
        steps = _find_source_steps(model, step_name)
        rates[..., steps, :] = np.minimum(rates[..., steps, :] * factor, 1)
    return rates


def _reweight_shares(shares: Floats, masks: dict[str, Array], target_shares: dict[str, float]) -> Floats:
    """Return `shares` rescaled so that the segments in each of `masks` sum to the matching target share."""
    other_shares = shares * ~np.any(list(masks.values()), axis=0)
    remainder = max(1 - sum(target_shares.values()), 0)
    if remainder > 1e-9 and not other_shares.any():
        raise SettingError(
            f"the mix lists every value, so its shares must add up to 1, not {1 - remainder:g}"
        )
    reweighted: Floats = other_shares * remainder / max(other_shares.sum(), EPSILON)
    for value, mask in masks.items():
        if not mask.any():
            raise SettingError(
                f"the `where` filters exclude every user with {value!r}; remove it from the mix"
            )
        reweighted += shares * mask * target_shares[value] / shares[mask].sum()
    return reweighted


def _find_source_steps(model: FunnelModel, target_name: str) -> list[int]:
    """Return the indexes of the steps that precede a step named `target_name`."""
    target_key = normalize_step_name(target_name)
    steps = [index for index, name in enumerate(model.steps[1:]) if normalize_step_name(name) == target_key]
    if not steps:
        raise SettingError(
            f"{target_name!r} is not a step after the first; choose one of: {_format_names(model.steps[1:])}"
        )
    return steps


def _match_segments(model: FunnelModel, dimension: str, value: str) -> Array:
    """Return a mask of the segments whose `dimension` is `value`. Without an exact match, case is ignored."""
    if dimension not in model.dimensions:
        state = (
            f"segmented only by {_format_names(model.dimensions)}" if model.dimensions else "not segmented"
        )
        raise SettingError(f"the data is {state}; add {dimension!r} to the setting `by`")
    candidates = [segment[dimension] for segment in model.segment_values]
    matches = [candidate == value for candidate in candidates]
    if not any(matches):
        matches = [normalize_step_name(candidate) == normalize_step_name(value) for candidate in candidates]
    if not any(matches):
        raise SettingError(
            f"no modelled segment has the {dimension} {value!r}; choose one of: {_format_names(candidates)}"
        )
    return np.insert(matches, POOLED_SEGMENT, False)


def _format_names(names: Iterable[str]) -> str:
    unique_names = list(dict.fromkeys(names))
    return ", ".join(unique_names[:_MAX_LISTED_NAMES]) + (
        ", ..." if len(unique_names) > _MAX_LISTED_NAMES else ""
    )
