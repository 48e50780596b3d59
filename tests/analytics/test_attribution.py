import gzip
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import polars as pl
import pytest

import stream
from stream.analytics.attribution.summary import (
    ATTRIBUTION_MODELS,
    MAX_SUMMARY_BYTES,
    MAX_SUMMARY_ROWS,
    build_attribution_summary,
    encode_attribution_summary,
)
from stream.analytics.loading import load_source
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.errors import InputError, SettingError
from stream.models.attribution.markov import MAX_CHANNELS
from stream.traffic import Traffic


def make_path_table(*rows):
    return pl.DataFrame(rows, ["path", "conversions", "value", "nulls"], orient="row")


def get_credits(attribution, field="conversions"):
    return {row.channel: getattr(row, field) for row in attribution.channels}


def generate_path_rows(seed, row_count=60):
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        conversions = rng.choice([0, 0, 1, 3])
        path = ">".join(rng.choices("abcd", [8, 4, 2, 1], k=rng.randint(1, 7)))
        rows.append((path, conversions, conversions * rng.uniform(1, 50), rng.randint(1, 5)))
    return rows


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("first", {"a": 30, "b": 0, "c": 0}),
        ("last", {"a": 0, "b": 0, "c": 30}),
        ("linear", {"a": 15, "b": 7.5, "c": 7.5}),
        ("position", {"a": 15, "b": 3, "c": 12}),
        ("time-decay", {"a": 10, "b": 4, "c": 16}),
        ("shapley", {"a": 10, "b": 10, "c": 10}),
    ],
)
def test_rule_based_models_split_credit_by_their_weights(model, expected):
    result = stream.attribute(paths=make_path_table(("a > b > a > c", 30, 60.0, 5)), model=model)
    assert get_credits(result) == pytest.approx(expected)
    assert get_credits(result, "value") == pytest.approx(
        {name: 2 * share for name, share in expected.items()}
    )


def test_position_model_splits_short_paths_between_endpoints():
    result = stream.attribute(paths=make_path_table(("a", 1, 0, 0), ("b>c", 1, 0, 0)), model="position")
    assert get_credits(result) == {"a": 1, "b": 0.5, "c": 0.5}


def test_shapley_credit_is_mean_marginal_contribution_over_permutations():
    rows, expected = generate_path_rows(1), Counter()

    def compute_coalition_value(channels):
        return sum(conversions for path, conversions, *_ in rows if set(path.split(">")) <= set(channels))

    for order in permutations("abcd"):
        for index, channel in enumerate(order):
            contribution = compute_coalition_value(order[: index + 1]) - compute_coalition_value(
                order[:index]
            )
            expected[channel] += contribution / 24
    assert get_credits(stream.attribute(paths=make_path_table(*rows), model="shapley")) == pytest.approx(
        expected
    )


def solve_dense_chain(rows, order, removed_channel):
    """Return the expected conversions and value per path, from a dense absorbing Markov chain."""
    transition_counts, visit_counts, rewards = Counter(), Counter(), defaultdict(lambda: np.zeros(2))
    for path, conversions, value, non_conversions in rows:
        touches = path.split(">")
        states = [tuple(touches[max(end - order, 0) : end]) for end in range(len(touches) + 1)]
        for transition in pairwise(states):
            transition_counts[transition] += conversions + non_conversions
        for state in states:
            visit_counts[state] += conversions + non_conversions
        rewards[states[-1]] += conversions, value
    states = sorted(state for state in visit_counts if removed_channel not in state)
    matrix = np.array(
        [[transition_counts[source, target] / visit_counts[source] for target in states] for source in states]
    )
    mean_rewards = [rewards[state] / visit_counts[state] for state in states]
    return np.linalg.solve(np.eye(len(states)) - matrix, mean_rewards)[0]


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_markov_credit_matches_dense_chain_solved_per_removal(order):
    rows = generate_path_rows(order)
    baseline = solve_dense_chain(rows, order, None)
    effects = np.array([1 - solve_dense_chain(rows, order, channel) / baseline for channel in "abcd"])
    result = stream.attribute(paths=make_path_table(*rows), order=order)
    shares = effects / effects.sum(axis=0) * [result.conversions, result.value]
    expected_by_field = {"removal_effect": effects[:, 0], "conversions": shares[:, 0], "value": shares[:, 1]}
    for field, expected in expected_by_field.items():
        assert get_credits(result, field) == pytest.approx(
            dict(zip("abcd", expected, strict=True)), rel=1e-10
        )


def test_non_converting_paths_change_markov_credit():
    converting_rows = [("a>c", 5, 0, 0), ("b>c", 5, 0, 0)]
    balanced = get_credits(stream.attribute(paths=make_path_table(*converting_rows)))
    # Most paths into c then come from a, so removing a loses most of the chain's conversions.
    skewed = get_credits(stream.attribute(paths=make_path_table(*converting_rows, ("a>c", 0, 0, 30))))
    assert balanced == pytest.approx({"a": 2.5, "b": 2.5, "c": 5})
    assert skewed == pytest.approx({"a": 4.375, "b": 0.625, "c": 5})


@pytest.mark.parametrize("model", ATTRIBUTION_MODELS)
@pytest.mark.parametrize(
    "rows",
    [
        [*generate_path_rows(7), ("", 4, 9.0, 2), (" > ", 1, 1.0, 0), (None, 1, 0.0, 0)],
        [("a>b", 1, 10.0, 0), ("c", 1, -10.0, 0)],
        [("a", 0, 0.0, 3)],
        [(">".join("ab" * 2000), 1, 1.0, 1)],
        [(">".join(map(str, range(60))), 1, 1.0, 0)],
        [],
    ],
    ids=["empty paths", "refund", "no conversions", "long cycle", "long acyclic path", "no rows"],
)
def test_credits_sum_to_totals(model, rows):
    result = stream.attribute(paths=make_path_table(*rows), model=model)
    for field, column in (("conversions", 1), ("value", 2)):
        expected = sum(row[column] for row in rows)
        assert sum(get_credits(result, field).values()) == pytest.approx(expected, abs=1e-9)
    expected_unattributed = sum(row[1] for row in rows if not (row[0] or "").strip(" >"))
    assert get_credits(result).get("(unattributed)", 0) == expected_unattributed


def test_transitions_include_start_and_absorbing_states():
    result = stream.attribute(paths=make_path_table(("a>a>b", 1, 0, 1), ("b", 0, 0, 2)))
    assert [(edge.source, edge.target, edge.count, edge.share) for edge in result.transitions] == [
        ("(start)", "a", 2, 0.5),
        ("(start)", "b", 2, 0.5),
        ("a", "a", 2, 0.5),
        ("a", "b", 2, 0.5),
        ("b", "(conversion)", 1, 0.25),
        ("b", "(no conversion)", 3, 0.75),
    ]


def test_public_path_table_matches_reference_credits(shared_data):
    expected_by_model = {
        "first": ([6308, 2831, 3164, 4606, 1606], 0),
        "last": ([8447, 989, 4167, 3355, 653], 0),
        "linear": ([7574.72, 2083.50, 3539.95, 3857.10, 1022.80], 0.005),
        "markov": ([5344.95, 2527.35, 3340.85, 3884.61, 1971.91], 0.005),
    }
    channels = ["alpha", "beta", "eta", "iota", "theta"]
    for model, (expected, tolerance) in expected_by_model.items():
        result = stream.attribute(paths=shared_data / "attribution-paths.csv", model=model)
        assert [get_credits(result)[channel] for channel in channels] == pytest.approx(
            expected, abs=tolerance
        )
    effects = [get_credits(result, "removal_effect")[channel] for channel in channels]
    assert effects == pytest.approx([0.5584, 0.2640, 0.3490, 0.4058, 0.2060], abs=5e-5)
    assert (result.conversions, round(result.value, 2)) == (19_785, 74_802.97)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.csv", b'\xef\xbb\xbfPath,Conversions\r\n"a, b > 7",2\r\n\r\n'),
        ("a.csv", b"path;total_conversions;total_conversion_value;total_null\na, b>7;2;;\n"),
        ("a.csv", b"path|conversions\na, b>7|2\n"),
        ("a.tsv.gz", gzip.compress(b"Conversion path\tconv\na, b >> 7\t 2.0\n", mtime=0)),
        ("a.parquet", pl.DataFrame({"path": [["a, b", "7"]] * 3, "converted": [True, True, False]})),
    ],
    ids=["BOM and CRLF", "semicolons", "pipes", "gzipped TSV", "Parquet lists"],
)
def test_path_table_formats_are_detected(tmp_path, file_name, content):
    path = tmp_path / file_name
    if isinstance(content, pl.DataFrame):
        content.write_parquet(path)
    else:
        path.write_bytes(content)
    assert get_credits(stream.attribute(paths=path, model="linear")) == {"7": 1, "a, b": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"route,conversions\na,1\n", "no path column.*route, conversions"),
        (b"path,sales\na,1\n", "no conversions column"),
        (b"path,conversions\na,1\nb,many\n", "row 2, has 'many' as conversions"),
        (b"path,conversions\na,-1\n", "'-1' as conversions; write a plain number from 0 up"),
        (b"path,conversions,value\na,1,inf\n", "'inf' as value"),
        (b"path,conversions,value\na,0,5\n", "row 1, has a value but no conversions"),
        (b"path,conversions\na,1,2\n", "cannot read .*paths.csv"),
        ("path,conversions\na,1\n".encode("utf-16"), "is not UTF-8 text"),
        (b"", "cannot read .*paths.csv"),
    ],
)
def test_invalid_path_table_error_names_cause(tmp_path, content, message):
    (tmp_path / "paths.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        stream.attribute(paths=tmp_path / "paths.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "magic"}, "no model 'magic'; choose one of: first"),
        ({"order": 5}, "from 1 to 4, not 5"),
        ({"model": "last", "order": 2}, "only the markov model"),
        ({"lookback": "7d"}, "leave out: lookback"),
    ],
)
def test_invalid_argument_error_names_remedy(arguments, message):
    with pytest.raises(SettingError, match=message):
        stream.attribute(paths=make_path_table(("a", 1, 0, 0)), **arguments)


def test_channel_limit_applies_only_to_markov_model():
    paths = make_path_table(*((str(channel), 1, 0, 0) for channel in range(MAX_CHANNELS + 1)))
    with pytest.raises(InputError, match=r"at most 5,000 channels.*5,001"):
        stream.attribute(paths=paths)
    assert len(stream.attribute(paths=paths, model="shapley").channels) == 5_001


def make_event_frame(*events):
    """Return a frame from `(user id, day of January, fields)` tuples."""
    rows = [{"user_id": user, "timestamp": f"2026-01-{day:02}", **fields} for user, day, fields in events]
    return pl.DataFrame(rows, infer_schema_length=None)


def make_click_fields(channel, **fields):
    return {"type": "ad_click", "ad": "banner", "channel": channel, **fields}


def make_purchase_fields(value, **fields):
    return {"type": "purchase", "product": "pen", "value": value, **fields}


def test_time_decay_weight_halves_per_half_life():
    events = make_event_frame(
        (1, 1, make_click_fields("early")),
        (1, 15, make_click_fields("late")),
        (1, 20, make_purchase_fields(100)),
    )
    assert get_credits(stream.attribute(events, model="time-decay"), "value") == {"late": 80, "early": 20}
    assert get_credits(stream.attribute(events, model="time-decay", half_life="14d")) == pytest.approx(
        {"late": 2 / 3, "early": 1 / 3}, abs=1e-6
    )


def test_cost_includes_non_converting_clicks():
    events = make_event_frame(
        (1, 1, make_click_fields("search", cost=2, landing_page="/a")),
        (2, 1, make_click_fields("search", cost=3, landing_page="/a")),
        (3, 1, make_click_fields("video", cost=4, landing_page="/b")),
        (1, 2, make_purchase_fields(20)),
        (4, 2, make_purchase_fields(7)),
    )
    result = stream.attribute(events)
    assert [
        (row.channel, row.value, row.cost, row.cost_per_conversion, row.return_on_spend)
        for row in result.channels
    ] == [
        ("search", 20, 5, 5, 4),
        ("video", 0, 4, None, 0),
        ("(unattributed)", 7, None, None, None),
    ]
    assert [(row.landing_page, row.channel, row.clicks, row.rate) for row in result.landings] == [
        ("/a", "search", 2, 0.5),
        ("/b", "video", 1, 0),
    ]


@pytest.mark.parametrize("model", ATTRIBUTION_MODELS)
def test_currencies_are_not_summed(model):
    events = make_event_frame(
        (1, 1, make_click_fields("search", cost=2, currency="USD")),
        (1, 2, make_purchase_fields(10, currency="USD")),
        (1, 3, make_purchase_fields(900, currency="JPY")),
    )
    result = stream.attribute(events, model=model)
    (row,) = result.channels
    assert (result.value, row.value, row.return_on_spend) == (None, None, None)
    assert row.value_by_currency == result.value_by_currency == {"JPY": 900, "USD": 10}
    assert row.return_on_spend_by_currency == {"USD": 5}


@pytest.mark.parametrize(
    ("events", "expected_note"),
    [
        ([(1, 1, {"type": "signup_state", "state": "session"})], "no purchase events"),
        ([(1, 1, make_purchase_fields(1))], "no ad_click events"),
        ([(1, 1, make_click_fields(None)), (1, 2, make_purchase_fields(1))], "--attribute-by"),
        (
            [(1, 1, make_click_fields("a", cost=1)), (1, 2, make_purchase_fields(1, currency="EUR"))],
            "(none) have no return on spend",
        ),
    ],
)
def test_notes_explain_missing_data(events, expected_note):
    assert expected_note in " ".join(stream.attribute(make_event_frame(*events)).notes)


@pytest.fixture(scope="module")
def traffic_events():
    return Traffic(people=3_000).events()


def test_last_touch_by_ad_matches_report_ad_credit(traffic_events):
    purchases, revenue = Counter(), Counter()
    for row in stream.report(traffic_events).ads:
        ad = row.ad.replace("(none)", "(unattributed)")
        purchases[ad] += row.purchases
        revenue[ad] += row.revenue
    result = stream.attribute(traffic_events, model="last", attribute_by="ad")
    assert (get_credits(result), get_credits(result, "value")) == (purchases, revenue)


def test_summary_record_is_independent_of_row_order(traffic_events):
    snapshot, reordered = load_source(traffic_events).snapshot, AggregateSet()
    reordered.add_rows(reversed(snapshot.aggregates.take_all_rows().items()))
    record = encode_attribution_summary(snapshot)
    assert encode_attribution_summary(replace(snapshot, aggregates=reordered)) == record
    document = json.loads(record)
    assert tuple(document["models"]) == ATTRIBUTION_MODELS
    for rows in document["models"].values():
        assert sum(row["conversions"] for row in rows) == pytest.approx(document["conversions"])
        assert sum(row["value"] for row in rows) == pytest.approx(document["value"])


def test_row_limit_applies_to_summary_record_but_not_object():
    channel_count = MAX_SUMMARY_ROWS + 1
    events = make_event_frame(*((user, 1, make_click_fields(f"c{user}")) for user in range(channel_count)))
    snapshot = load_source(events).snapshot
    assert len(build_attribution_summary(snapshot).models["last"]) == channel_count
    assert len(json.loads(encode_attribution_summary(snapshot))["models"]["last"]) == MAX_SUMMARY_ROWS


def test_summary_record_with_long_names_is_truncated_to_byte_limit():
    events = make_event_frame(*((user, 1, make_click_fields(f"{user:x>4000}")) for user in range(100)))
    record = encode_attribution_summary(load_source(events).snapshot)
    assert len(record) <= MAX_SUMMARY_BYTES
    assert 0 < len(json.loads(record)["models"]["last"]) < 100


def test_too_many_currencies_raise_in_attribute_and_become_note_in_summary():
    events = make_event_frame(
        *((user, 1, make_purchase_fields(1, currency=f"order-{user}")) for user in range(201))
    )
    with pytest.raises(InputError, match="at most 200 currencies, and purchases have 201"):
        stream.attribute(events)
    document = json.loads(encode_attribution_summary(load_source(events).snapshot))
    assert list(document) == ["format", "notes"]
    assert "200 currencies" in document["notes"][0]
