"""Events that reproduce the ad matrix in John Berryman's article on counting with Cassandra."""

import numpy as np
import polars as pl

COMPANY = "Apple"
CLICKS = {"iPadAd": 17_533, "iPhoneAd": 28_131, "iPodAd": 11_299}
CONVERSIONS = {
    "iPadAd": {"iPad": 210, "iPhone": 3, "iPod": 152},
    "iPhoneAd": {"iPad": 7, "iPhone": 1_409, "iPod": 4},
    "iPodAd": {"iPad": 6, "iPhone": 2, "iPod": 15},
}
PRICES = {"iPad": "499.99", "iPhone": "799.10", "iPod": "199.30"}
_START_S = 1_767_225_600


def generate_ad_matrix_events(seed=0):
    """Return a shuffled frame of native events. Each user clicks once, and any purchase is an hour later."""
    rng = np.random.default_rng(seed)
    frames = []
    for ad, click_count in CLICKS.items():
        clicks = pl.DataFrame({"timestamp": _START_S + rng.integers(0, 20 * 86_400, click_count)})
        clicks = clicks.with_columns(
            user_id=f"{ad}-" + pl.row_index().cast(pl.String), company=pl.lit(COMPANY)
        )
        frames.append(clicks.with_columns(type=pl.lit("ad_click"), ad=pl.lit(ad)))
        for product, conversion_count in CONVERSIONS[ad].items():
            frames.append(
                clicks[rng.choice(click_count, conversion_count, replace=False)].with_columns(
                    pl.col("timestamp") + 3_600,
                    type=pl.lit("purchase"),
                    product=pl.lit(product),
                    value=pl.lit(PRICES[product]),
                )
            )
    events = pl.concat(frames, how="diagonal")
    return events[rng.permutation(events.height)]
