import numpy as np
import polars as pl
import pytest
import yaml

import stream
from stream.cli.config_generator import generate_config

STEPS = ["visit", "signup", "trial", "paid"]


def build_events(user="user_id", event="event", ending=None):
    """Return shuffled events of 200 people. With an `ending`, every second person who stops early has that event."""
    rng, rows = np.random.default_rng(0), []
    for person in range(200):
        names = STEPS[: rng.integers(1, 5)]
        if ending and len(names) < len(STEPS) and person % 2:
            names = [*names, ending]
        device = str(rng.choice(["mobile", "desktop"]))
        rows += [
            (device, f"p{person}", name, 1_767_000_000 + 600 * person + 60 * index)
            for index, name in enumerate(names)
        ]
    events = pl.DataFrame(rows, ["device", user, event, "ts"], orient="row")
    return events.sample(fraction=1, shuffle=True, seed=0).with_row_index("event_id")


@pytest.fixture
def infer_settings(tmp_path):
    def infer(events):
        path, warnings = tmp_path / "events.csv", []
        events.write_csv(path)
        return yaml.safe_load(generate_config([str(path)], warnings.append)), warnings

    return infer


@pytest.mark.parametrize("user", ["session_id", "Account Number", "who", "customerId"])
@pytest.mark.parametrize("event", ["event_name", "what", "status"])
def test_user_repeats_and_event_varies_within_a_person(infer_settings, user, event):
    settings, _ = infer_settings(build_events(user, event))
    assert settings["mapping"] == {"user": user, "time": "ts", "event": event}
    assert settings["steps"] == STEPS


def test_values_overrule_common_names(infer_settings):
    events = build_events("session_id", "what").rename({"event_id": "uid", "device": "stage"})
    settings, warnings = infer_settings(events.with_columns(created_at=pl.min("ts").over("session_id")))
    assert settings["mapping"] == {"user": "session_id", "time": "ts", "event": "what"}
    assert any("'what'" in warning for warning in warnings)


def test_constant_columns_are_never_the_event(infer_settings):
    settings, warnings = infer_settings(build_events().drop("event"))
    assert settings["mapping"]["event"] == "COLUMN"
    assert "no column looks like the event" in warnings[0]


@pytest.mark.parametrize(("ending", "warning_count"), [("Cancelled", 0), ("closed", 1)])
def test_exits_are_not_steps(infer_settings, ending, warning_count):
    settings, warnings = infer_settings(build_events(ending=ending))
    assert (settings["steps"], settings["exits"], len(warnings)) == (STEPS, [ending], warning_count)


def test_steps_are_ordered_by_precedence_instead_of_frequency(infer_settings):
    events = build_events()
    payers = events.filter(event="paid")
    direct_payments = payers.with_columns(user_id=pl.col("user_id") + "b")
    assert infer_settings(pl.concat([events, direct_payments.head(30)]))[0]["steps"] == STEPS


def test_preset_export_links_anonymous_steps_to_the_user(tmp_path):
    events = build_events().select(
        "event",
        type=pl.lit("track"),
        messageId=pl.col("event_id").cast(pl.String),
        anonymousId="a" + pl.col("user_id"),
        userId=pl.when(pl.col("event") != "visit").then("user_id"),
        timestamp="ts",
    )
    events.write_ndjson(tmp_path / "events.jsonl")
    settings = yaml.safe_load(generate_config([str(tmp_path / "events.jsonl")]))
    assert (settings["mapping"], settings["steps"]) == ({"preset": "segment"}, STEPS)


@pytest.mark.parametrize(
    ("file_name", "first_steps", "exits"),
    [
        (
            "bpi-2012.csv.gz",
            ["A_SUBMITTED", "A_PREACCEPTED", "A_ACCEPTED", "A_FINALIZED"],
            ["A_DECLINED", "A_CANCELLED"],
        ),
        ("ecom.csv.gz", ["product_view", "add_to_cart", "cart", "shipping_details"], None),
    ],
)
def test_real_logs(shared_data, file_name, first_steps, exits):
    settings = yaml.safe_load(generate_config([str(shared_data / file_name)]))
    assert (settings["steps"][:4], settings.get("exits")) == (first_steps, exits)


@pytest.mark.parametrize(
    ("renames", "steps", "flag"),
    [
        ({"event_id": "uid", "user_id": "who"}, STEPS, "--user"),
        ({"device": "stage", "event": "what"}, ["mobile", "desktop"], "--event"),
    ],
)
def test_report_warns_if_the_values_contradict_an_inferred_column(renames, steps, flag):
    warnings = []
    stream.report(build_events().rename(renames), steps=steps, on_warning=warnings.append)
    assert len(warnings) == 1
    assert warnings[0].endswith(flag)


def test_directory_that_is_partitioned_by_event_is_sampled_across_files(tmp_path):
    for (name,), events in build_events().partition_by("event", as_dict=True, include_key=False).items():
        (directory := tmp_path / f"event={name}").mkdir()
        events.write_csv(directory / "part-0.csv")
    assert yaml.safe_load(generate_config([str(tmp_path)]))["steps"] == list(STEPS)


@pytest.mark.parametrize("time_format", ["%b %d, %Y %I:%M %p", "%m/%d/%y %H:%M", "%d-%b-%Y %H:%M"])
def test_time_column_is_recognized_in_any_readable_spelling(infer_settings, time_format):
    events = build_events().with_columns(pl.from_epoch("ts").dt.to_string(time_format))
    settings, _ = infer_settings(events.rename({"ts": "when"}))
    assert (settings["mapping"]["time"], settings["steps"]) == ("when", list(STEPS))


@pytest.mark.parametrize("user", ["uid", "customer", "case:concept:name"])
def test_ten_digit_user_ids_are_not_times(infer_settings, user):
    events = build_events(user).with_columns(pl.col(user).str.slice(1).cast(pl.Int64) + 1_500_000_000)
    assert infer_settings(events)[0]["mapping"]["user"] == user


def test_time_of_day_is_not_the_time_column(infer_settings):
    times = pl.from_epoch("ts")
    events = build_events().with_columns(date=times.dt.date(), time=times.dt.to_string("%T")).drop("ts")
    settings, warnings = infer_settings(events)
    assert settings["mapping"]["time"] == "date"
    assert "has only dates" in warnings[0]
