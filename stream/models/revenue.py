"""Revenue per conversion, estimated separately for each currency."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from stream.columnar.jit import Floats
from stream.config.rules import MISSING_VALUE
from stream.engine.aggregates.table_schema import MILLION
from stream.engine.measures.conversion_value import CONVERSION_VALUES, CONVERSIONS
from stream.models.numeric import EPSILON, scatter_add
from stream.models.survival.distributions import POOLED_SEGMENT
from stream.models.survival.segment_shrinkage import SegmentCounts, compute_long_period_weights
from stream.models.survival.training_data import TrainingData

MAX_CURRENCIES = 32
# A segment's mean is shrunk toward the pooled mean, which has the weight of this many conversions.
_PRIOR_CONVERSIONS = 20


@dataclass(frozen=True)
class Revenue:
    """Revenue per conversion, including conversions with none in `currency`. `means` is indexed by segment."""

    currency: str
    means: Floats
    variance: float
    # The estimation variance of the pooled mean.
    mean_variance: float


def fit_revenue(data: TrainingData, segments: SegmentCounts) -> tuple[Revenue, ...]:
    """Return decay-weighted revenue estimates for the `MAX_CURRENCIES` most frequent currencies in `data`."""
    values = data.get_frame(CONVERSION_VALUES).filter(pl.col("count") > 0).sort(CONVERSION_VALUES.keys)
    if values.is_empty():
        return ()

    def sum_by_segment(rows: pl.DataFrame, value_expr: pl.Expr) -> Floats:
        rows = rows.with_columns(segment=segments.index_expr, value=value_expr)
        weighted = rows["value"].to_numpy() * compute_long_period_weights(data, rows["era"].to_numpy())
        return scatter_add((len(segments.keys) + 1,), (rows["segment"].to_numpy(),), weighted)

    conversions = sum_by_segment(data.get_frame(CONVERSIONS), pl.col("count"))
    total_conversions = max(conversions.sum(), EPSILON)
    amount = pl.col("whole") + pl.col("millionths") / MILLION
    frequencies = values.group_by("currency").agg(pl.col("count").sum()).sort(-pl.col("count"), "currency")
    revenues = []
    for currency in frequencies["currency"].head(MAX_CURRENCIES):
        currency_rows = values.filter(pl.col("currency") == currency)
        sums = sum_by_segment(currency_rows, amount)
        pooled_mean = sums.sum() / total_conversions
        means = (sums + _PRIOR_CONVERSIONS * pooled_mean) / (conversions + _PRIOR_CONVERSIONS)
        means[POOLED_SEGMENT] = pooled_mean
        mean_square = sum_by_segment(currency_rows, amount**2 / pl.col("count")).sum() / total_conversions
        variance = max(mean_square - pooled_mean**2, 0)
        revenues.append(
            Revenue(
                currency=currency or MISSING_VALUE,
                means=means.astype(np.float32),
                variance=float(variance),
                mean_variance=float(variance / total_conversions),
            )
        )
    return tuple(revenues)
