"""The built-in transform that plots sampled step durations against observed ones."""

import numpy as np
import polars as pl

from stream.analytics.duration_plot import DurationPanel, render_duration_svg
from stream.columnar.jit import Floats
from stream.errors import InputError
from stream.transforms.function_binding import require_columns

_TRANSITION_KEY = ("funnel", "from", "to")
_BIN_COUNT = 40
_TICKS_S = {"1 s": 1, "1 min": 60, "10 min": 600, "1 h": 3600, "6 h": 21_600, "1 d": 86_400, "7 d": 604_800}


def plot_durations(population: pl.DataFrame, samples: pl.DataFrame) -> str:
    """Return an SVG with a panel per transition that occurs in both `population` and `samples`.

    Both need the columns `funnel`, `from`, `to` and `wait_s`.
    """
    observed, sampled = _group_durations(population), _group_durations(samples)
    panels = [
        _build_panel(f"{key[1]} to {key[2]}", observed[key], sampled[key])
        for key in sampled
        if key in observed
    ]
    if not panels:
        raise InputError(
            "the two inputs have no transition in common; pass the transitions, then the samples"
        )
    return render_duration_svg(panels)


def _group_durations(frame: pl.DataFrame) -> dict[tuple[object, ...], Floats]:
    require_columns(frame, [*_TRANSITION_KEY, "wait_s"])
    groups = frame.drop_nulls("wait_s").partition_by(_TRANSITION_KEY, as_dict=True)
    return {key: group["wait_s"].to_numpy() for key, group in groups.items()}


def _build_panel(title: str, observed_s: Floats, sampled_s: Floats) -> DurationPanel:
    log_durations = [np.log1p(durations_s.clip(0)) for durations_s in (observed_s, sampled_s)]
    bin_edges = np.histogram_bin_edges(np.concatenate(log_durations), _BIN_COUNT)
    shares = np.array([np.histogram(values, bin_edges)[0] / len(values) for values in log_durations])
    observed_heights, sampled_heights = shares / shares.max()
    ticks = [
        (float((np.log1p(seconds) - bin_edges[0]) / (bin_edges[-1] - bin_edges[0])), label)
        for label, seconds in _TICKS_S.items()
    ]
    return DurationPanel(
        title,
        f"Share of waits, on a log scale: {len(observed_s):,} observed, {len(sampled_s):,} sampled",
        series={"observed": observed_heights, "sampled": sampled_heights},
        ticks=[(position, label) for position, label in ticks if 0 <= position <= 1],
    )
