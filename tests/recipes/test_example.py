import shutil
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest

import stream
from stream.common.time import get_current_time_us
from stream.config.rules import Rules
from stream.events.readers.event_reader import read_records
from stream.recipes.funnel_transforms import compute_transitions, map_events
from stream.transforms.function_binding import STEP_NOTES

EXAMPLE_DIRECTORY = Path(__file__).resolve().parents[2] / "examples" / "page_views"


@pytest.fixture
def step_notes():
    notes = []
    token = STEP_NOTES.set(notes)
    yield notes
    STEP_NOTES.reset(token)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    recipe_directory = tmp_path_factory.mktemp("example")
    for name in ("recipe.yaml", "page_views.py"):
        shutil.copy(EXAMPLE_DIRECTORY / name, recipe_directory)
    report = stream.pipe(recipe_directory / "recipe.yaml")
    assert {step.status for step in report.steps} == {"ran"}
    return recipe_directory / "data"


def test_transitions_match_report_counts(data_directory):
    funnel = stream.report(data_directory / "events.parquet", count="journeys").funnels[0]
    arrivals = dict(pl.read_parquet(data_directory / "transitions.parquet")["to"].value_counts().rows())
    assert arrivals == {step.name: step.reached for step in funnel.steps} | {"(timed out)": funnel.timed_out}
    assert arrivals["session"] == 6000


def test_sampled_durations_match_observed_medians(data_directory):
    population, samples = (
        dict(pl.read_parquet(data_directory / name).group_by("to").agg(pl.median("wait_s")).rows())
        for name in ("transitions.parquet", "samples.parquet")
    )
    assert samples.keys() == {"lead", "opportunity", "complete"}
    # The median of 900 lognormal durations has a standard error of about 3%.
    assert samples == pytest.approx({step: population[step] for step in samples}, rel=0.12)
    # An observed and a sampled series for each of the three transitions.
    assert len(ElementTree.parse(data_directory / "waits.svg").findall(".//{*}polyline")) == 6


def test_simulated_users_convert_at_true_device_rates(data_directory):
    users = pl.read_csv(data_directory / "simulated_users.csv")
    assert set(users.group_by("device", "weekday").len()["len"]) == {1000}
    rates = dict(users.group_by("device").agg((pl.col("outcome") == "converted").mean()).rows())
    # Three standard errors for the 600 tablet users in the training set.
    assert rates == pytest.approx({"mobile": 0.108, "desktop": 0.238, "tablet": 0.149}, abs=0.045)


def test_second_run_skips_every_step(data_directory):
    assert {step.status for step in stream.pipe(data_directory.parent / "recipe.yaml").steps} == {"unchanged"}


@pytest.mark.usefixtures("step_notes")
def test_transitions_include_held_property():
    events = pl.DataFrame(
        {
            "type": "signup_state",
            "user_id": "u",
            "state": "cart",
            "size": ["S", "L"],
            "timestamp": "2026-01-05",
        }
    )
    transitions = compute_transitions(events, steps=["cart", "paid"], hold="size")
    assert sorted(transitions.select("to", "held_size").rows()) == [("cart", "L"), ("cart", "S")]


def test_map_events_matches_records_that_send_publishes(step_notes):
    mapping = {"user": "visitor", "time": "viewed_at", "pages": {"/": "session", "/signup": "lead"}}
    page_views = pl.DataFrame(
        {
            "visitor": ["ana", "bo", None, "cy"],
            "viewed_at": ["2026-01-05T10:00:00.25Z", "2026-01-06", "2026-01-07", "2026-01-08"],
            "url": ["/", "/help", "/", "/signup"],
            "seats": [None, 2, 3, 4],
            "Größe": ["S", "M", "L", ""],
            "tags": [["a"], [], None, ["b", "c"]],
            "unset": pl.Series([None] * 4, dtype=pl.String),
        }
    )
    [chunk] = read_records(page_views, Rules(mapping=mapping), now_us=get_current_time_us())
    expected = (
        pl.read_ndjson(b"\n".join(chunk.records.to_bytes()))
        .drop("$mapping")
        .with_columns(pl.col("timestamp").str.to_datetime(time_unit="us", time_zone="UTC"))
    )
    events = map_events(page_views, **mapping)
    assert events.schema == expected.schema
    assert events.rows() == expected.rows()
    assert events["user_id"].to_list() == ["ana", "cy"]
    assert step_notes[-1] == "of 4 rows, 1 were rejected and 1 matched nothing"
