"""Model selection, and the summary of all attribution models that the dashboard shows and the workers publish."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from stream.analytics.attribution.builder import build_attribution_data
from stream.analytics.attribution.schema import ChannelCredit, ChannelTransition, Landing
from stream.common.json import to_json
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.errors import InputError, SettingError
from stream.models.attribution.markov import MAX_ORDER
from stream.models.attribution.rule_based import WEIGHT_FUNCTIONS

ATTRIBUTION_MODELS = (*WEIGHT_FUNCTIONS, "markov")
SUMMARY_FORMAT = 1
# The encoded summary must fit in one Kafka record.
MAX_SUMMARY_ROWS, MAX_SUMMARY_BYTES = 200, 800_000


@dataclass(frozen=True, kw_only=True)
class AttributionSummary:
    """The credit under every model, with the largest rows first. If `models` is empty, `notes` has the reason."""

    as_of: datetime | None = None
    conversions: float = 0
    value: float | None = None
    value_by_currency: dict[str, float] = field(default_factory=dict)
    non_converting_paths: float = 0
    notes: tuple[str, ...]
    models: dict[str, tuple[ChannelCredit, ...]] = field(default_factory=dict)
    transitions: tuple[ChannelTransition, ...] = ()
    landings: tuple[Landing, ...] = ()


def parse_model(model: str, order: int | None) -> tuple[str, int | None]:
    """Return the canonical name of `model` and its Markov order, or raise `SettingError`.

    >>> parse_model("Time_Decay", None), parse_model("last-touch", None), parse_model("markov", None)
    (('time-decay', None), ('last', None), ('markov', 1))
    """
    name = model.lower().replace("_", "-").removesuffix("-touch")
    if name not in ATTRIBUTION_MODELS:
        raise SettingError(f"there is no model {model!r}; choose one of: {', '.join(ATTRIBUTION_MODELS)}")
    if order is None:
        return name, 1 if name == "markov" else None
    if name != "markov":
        raise SettingError(f"only the markov model has an order; omit it for {name}")
    if order not in range(1, MAX_ORDER + 1):
        raise SettingError(f"order must be from 1 to {MAX_ORDER}, not {order!r}")
    return name, order


def build_attribution_summary(snapshot: AggregateSnapshot) -> AttributionSummary:
    """Return the credit in `snapshot` under every model, with a Markov chain of order 1.

    Data that exceeds a model's limits produces a note instead of an exception.
    """
    try:
        data = build_attribution_data(snapshot)
    except InputError as error:
        return AttributionSummary(notes=(str(error),))
    credits_by_model, notes = {}, data.list_notes(None)
    for model in ATTRIBUTION_MODELS:
        try:
            credits_by_model[model] = data.compute_credits(*parse_model(model, None))
        except InputError as error:
            notes.append(str(error))
    return AttributionSummary(
        as_of=data.as_of,
        **data.totals,
        notes=tuple(notes),
        models=credits_by_model,
        transitions=tuple(sorted(data.transitions, key=lambda transition: -transition.count)),
        landings=data.landings,
    )


def encode_attribution_summary(snapshot: AggregateSnapshot) -> bytes:
    """Return the summary of `snapshot` as a JSON record. Equal snapshots give equal bytes.

    Each list is truncated to `MAX_SUMMARY_ROWS`, or to fewer rows if the record exceeds `MAX_SUMMARY_BYTES`.
    """
    summary = build_attribution_summary(snapshot)
    if not summary.models:
        return to_json({"format": SUMMARY_FORMAT, "notes": summary.notes})
    max_rows = MAX_SUMMARY_ROWS
    while True:
        record = to_json({"format": SUMMARY_FORMAT, **vars(truncate_summary(summary, max_rows))})
        if len(record) <= MAX_SUMMARY_BYTES or not max_rows:
            return record
        max_rows //= 2


def truncate_summary(summary: AttributionSummary, max_rows: int = MAX_SUMMARY_ROWS) -> AttributionSummary:
    """Return `summary` with only the `max_rows` largest rows of each list."""
    return replace(
        summary,
        models={model: credits[:max_rows] for model, credits in summary.models.items()},
        transitions=summary.transitions[:max_rows],
        landings=summary.landings[:max_rows],
    )
