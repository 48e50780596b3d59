"""Markov chain attribution by removal effects, solved as linear systems instead of by simulation.

A state is the last `order` channels of a path. Removing a channel redirects every transition into it to the
non-converting absorbing state. Its removal effect is the share of the outcomes that are then lost.

The chain is the maximum likelihood fit, so its expected visits to each state equal the observed counts. A removal
loses all visits to the removed states, and the visits downstream of those: `lost = visits` on removed states and
`lost = P' lost` elsewhere. That is one sparse system per channel. It is solved with GMRES, because the LU factors
of a chain of order 3 or 4 are nearly dense.
"""

from typing import Any, NamedTuple

import numpy as np

from stream.columnar.jit import Array, Floats, Ints
from stream.errors import InputError
from stream.models.attribution.paths import ChannelPaths, sum_rows_by_group

MAX_ORDER = 4
# Keeps the code of a transition at `MAX_ORDER` below 2**63.
MAX_CHANNELS = 5_000
# The limit on channels times distinct transitions, to which run time is proportional. This takes about a minute.
MAX_WORK = 1_000_000_000
_TOLERANCE = 1e-13


class ChainTransitions(NamedTuple):
    """The distinct transitions between states, with their counts. State 0 is the start state."""

    sources: Ints
    targets: Ints
    counts: Floats
    # Each state's latest channel, or -1 for the start state.
    channels: Ints
    # The final state of each non-empty path.
    last_states: Ints


def count_chain_transitions(paths: ChannelPaths, order: int) -> ChainTransitions:
    """Return the transitions of `paths` in a Markov chain of `order`."""
    radix = len(paths.channels) + 1
    # A code's digits are a touch and the `order` touches before it, with the latest as the least significant.
    # The digit 0 pads the positions before the start of the path.
    digits = paths.touches + 1
    codes = digits.copy()
    for lag in range(1, order + 1):
        codes[lag:] += digits[:-lag] * (paths.positions[lag:] >= lag) * radix**lag
    path_counts = paths.outcomes[:, 0] + paths.non_conversions
    transition_codes, counts = _sum_by_code(codes, np.repeat(path_counts, paths.lengths))
    target_codes = transition_codes % radix**order
    state_codes = np.union1d([0], target_codes)
    return ChainTransitions(
        sources=np.searchsorted(state_codes, transition_codes // radix),
        targets=np.searchsorted(state_codes, target_codes),
        counts=counts,
        channels=state_codes % radix - 1,
        last_states=np.searchsorted(
            state_codes, codes[paths.end_offsets[paths.lengths > 0] - 1] % radix**order
        ),
    )


def compute_markov_credit(paths: ChannelPaths, order: int) -> tuple[Floats, Floats]:
    """Return the credit by (channel, outcome), and each channel's removal effect on conversions.

    Raise `InputError` if the chain of `order` exceeds `MAX_CHANNELS` or `MAX_WORK`, or the solver does not converge.
    """
    channel_count = len(paths.channels)
    if channel_count > MAX_CHANNELS:
        raise _build_limit_error(
            f"supports at most {MAX_CHANNELS:,} channels, but the paths have {channel_count:,}"
        )
    transitions = count_chain_transitions(paths, order)
    if len(transitions.counts) * channel_count > MAX_WORK:
        raise _build_limit_error(
            f"supports at most {MAX_WORK // channel_count:,} distinct transitions among {channel_count:,} "
            f"channels, but order {order} has {len(transitions.counts):,}"
        )
    outcomes = paths.outcomes[paths.lengths > 0]
    # Attribute refunds separately from sales. Net effects could sum to zero, which would make the shares diverge.
    amounts = np.hstack([np.maximum(outcomes, 0), np.maximum(-outcomes, 0)])
    state_amounts = sum_rows_by_group(transitions.last_states, amounts, len(transitions.channels))
    totals = state_amounts.sum(axis=0)
    losses = _compute_removal_losses(transitions, state_amounts, channel_count)
    sales, refunds = np.hsplit(_divide_where_nonzero(losses, losses.sum(axis=0)) * totals, 2)
    return sales - refunds, _divide_where_nonzero(losses, totals)[:, 0]


def _compute_removal_losses(
    transitions: ChainTransitions, state_amounts: Floats, channel_count: int
) -> Floats:
    """Return the part of `state_amounts` that is lost when each channel is removed, by (channel, amount)."""
    from scipy import sparse
    from scipy.sparse.linalg import LinearOperator, gmres

    state_count = len(transitions.channels)
    # Scaled by the square roots of the visits, the operator is a contraction, so restarted GMRES must converge.
    scales = np.sqrt(np.bincount(transitions.targets, transitions.counts, state_count))
    scales[0] = 1
    scaled_counts = transitions.counts / (scales[transitions.sources] * scales[transitions.targets])
    matrix = sparse.csr_array(
        (scaled_counts, (transitions.targets, transitions.sources)), (state_count, state_count)
    )
    losses = np.zeros((channel_count, state_amounts.shape[1]))
    for channel in range(channel_count):
        is_retained = transitions.channels != channel

        def apply_operator(lost_visits: Floats, is_retained: Array = is_retained) -> Any:
            return lost_visits - is_retained * (matrix @ lost_visits)

        system = LinearOperator((state_count, state_count), apply_operator, dtype=np.float64)
        lost_visits, exit_code = gmres(
            system, scales * ~is_retained, rtol=_TOLERANCE, restart=30, maxiter=1_000
        )
        if exit_code:
            raise _build_limit_error("did not converge, because the paths are too long")
        losses[channel] = np.maximum(lost_visits / scales, 0) @ state_amounts
    return losses


def _sum_by_code(codes: Ints, weights: Floats) -> tuple[Ints, Floats]:
    if codes.max(initial=0) > 4 * len(codes):
        unique_codes, inverse = np.unique(codes, return_inverse=True)
        return unique_codes, np.bincount(inverse, weights).astype(np.float64)
    sums = np.bincount(codes, weights).astype(np.float64)
    return np.flatnonzero(sums), sums[sums != 0]


def _divide_where_nonzero(numerator: Floats, denominator: Floats) -> Floats:
    quotient: Floats = np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)
    return quotient


def _build_limit_error(problem: str) -> InputError:
    return InputError(f"the Markov model {problem}; group channels, lower the order or use another model")
