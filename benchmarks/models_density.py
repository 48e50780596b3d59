"""Compare the fitted density of a step duration with SciPy's and KDEpy's, on heavily right-censored data.

The error is the integrated squared difference from the true density of the log duration, among people who advance
within the window. The peers receive the uncensored log durations. KDEpy runs in a separate virtual environment.
"""

import argparse
import json
import subprocess

import numpy as np
import polars as pl
from scipy.stats import gaussian_kde, norm

from stream.analytics.loading import load_source
from stream.common.time import DAY_US
from stream.engine.measures.step_durations import ADVANCED
from stream.engine.measures.time_bins import FULL_WINDOW_BIN
from stream.models import fit_model
from stream.models.survival.distributions import to_durations
from stream.models.survival.kde import BIN_WIDTH

PEER_REQUIREMENTS = ("KDEpy==1.1.12",)
WINDOW_DAYS = 30
# Lognormal mixtures. Each component is (weight, median in days, standard deviation of the logarithm).
MIXTURES = {"lognormal": [(1, 5, 0.8)], "bimodal": [(0.5, 1 / 24, 0.5), (0.5, 8, 0.4)]}
LOG_DAYS = np.log(to_durations(np.arange(1, FULL_WINDOW_BIN) + 0.5) * WINDOW_DAYS)
_START_US = 20_000 * DAY_US
_KDEPY_SCRIPT = """
import json, sys, numpy as np
from KDEpy import FFTKDE
def fit_density(sample, rule):
    return np.interp(grid, *FFTKDE(bw=rule).fit(np.array(sample)).evaluate(4096), left=0, right=0).tolist()
grid, samples = json.load(sys.stdin)
json.dump([[fit_density(sample, rule) for sample in samples] for rule in ("silverman", "ISJ")], sys.stdout)
"""


def generate_sample(components, seed, entry_count=5_000, days=WINDOW_DAYS, is_censored=True):
    """Return a snapshot of `days` of entries, of which 40% advance, and the logarithms of the observed durations.

    Unless `is_censored`, the snapshot is taken after every window has closed.
    """
    rng = np.random.default_rng(seed)
    weights, medians, log_stds = np.array(components).T
    indexes = rng.choice(len(components), entry_count, p=weights)
    entry_days, durations = (
        rng.uniform(0, days, entry_count),
        medians[indexes] * rng.lognormal(0, log_stds[indexes]),
    )
    end_day = days if is_censored else days + WINDOW_DAYS + 1
    advances = (rng.random(entry_count) < 0.4) & (durations <= WINDOW_DAYS)
    observed = np.flatnonzero(advances & (entry_days + durations <= end_day))
    event_days = np.r_[entry_days, (entry_days + durations)[observed]]
    events = pl.DataFrame(
        {
            "user_id": np.r_[np.arange(entry_count), observed],
            "timestamp": (event_days * DAY_US).astype(np.int64) + _START_US,
            "state": ["in"] * entry_count + ["out"] * len(observed),
            "type": "signup_state",
        }
    )
    snapshot = load_source(events, steps="in,out", as_of=_START_US + end_day * DAY_US).snapshot
    return snapshot, np.log(durations[observed])


def fit_density(snapshot, bandwidth=None):
    """Return the fitted density of the log duration at `LOG_DAYS`."""
    masses = fit_model(snapshot, snapshot.rules.funnels[0], bandwidth=bandwidth).overall[ADVANCED, 0, 1:]
    return masses / masses.sum() / BIN_WIDTH


def compute_squared_error(density, components):
    """Return the integrated squared error of `density` from the mixture of `components`."""
    true_density = sum(
        weight * norm.pdf(LOG_DAYS, np.log(median), log_std) for weight, median, log_std in components
    )
    return ((density - true_density / true_density.sum() / BIN_WIDTH) ** 2).sum() * BIN_WIDTH


def main():
    from benchmarks.programs import install_peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--entrants", type=int, default=5_000)
    parser.add_argument("--days", type=int, default=WINDOW_DAYS)
    options = parser.parse_args()
    python = install_peer("kdepy", PEER_REQUIREMENTS)
    for name, components in MIXTURES.items():
        samples = [
            generate_sample(components, seed, options.entrants, options.days) for seed in range(options.runs)
        ]
        peer_input = json.dumps([LOG_DAYS.tolist(), [log_durations.tolist() for _, log_durations in samples]])
        peer_output = subprocess.check_output([python, "-c", _KDEPY_SCRIPT], input=peer_input, text=True)
        densities_by_method = {
            "funnelstream": [fit_density(snapshot) for snapshot, _ in samples],
            "SciPy": [gaussian_kde(log_durations)(LOG_DAYS) for _, log_durations in samples],
            **dict(zip(("KDEpy Silverman", "KDEpy ISJ"), json.loads(peer_output), strict=True)),
        }
        errors = (
            f"{method} {1_000 * np.mean([compute_squared_error(density, components) for density in densities]):.2f}"
            for method, densities in densities_by_method.items()
        )
        print(f"{name}, error x 1,000:", ", ".join(errors))


if __name__ == "__main__":
    main()
