import json
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import stream
from stream.analytics.loading import load_source
from stream.analytics.simulation import run_simulation
from stream.cli import app
from stream.errors import InputError, SettingError
from stream.models.simulation.scenario import Scenario
from stream.models.simulation.simulator import Simulator, handle_simulation_request
from stream.traffic import Traffic, encode_json_lines
from tests.support.synthetic_logs import build_log, fit_first_funnel, load_snapshot_at

TRAFFIC = Traffic(people=60_000, exit_state="left", seed=7)
TRUE_RATES = {device.name: np.prod(device.rates) for device in TRAFFIC.devices}
# These names need escaping in SVG, in Rich markup and in a spreadsheet.
SPECIAL_STEPS = ("in", "<b>[red]", "=next", "out")


@pytest.fixture(scope="module")
def snapshot():
    return load_source(TRAFFIC.events(), by="device,weekday", exits="left").snapshot


@pytest.fixture(scope="module")
def model(snapshot):
    return fit_first_funnel(snapshot)


@pytest.fixture(scope="module")
def events_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "events.jsonl"
    path.write_bytes(encode_json_lines(Traffic(people=6_000, steps=SPECIAL_STEPS).events()))
    return path


def run_scenario(model, **fields):
    return Simulator(model, Scenario.parse({"users": 400_000} | fields)).run()


def run_command(name, events_path, *flags):
    arguments = [name, str(events_path), "--steps", ",".join(SPECIAL_STEPS), *map(str, flags)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_baseline_matches_the_true_rates_and_times(model):
    outcomes = TRAFFIC.outcomes()
    conversion_times_s = (outcomes["complete"] - outcomes["session"]).dt.total_seconds()
    baseline = run_scenario(model).baseline
    assert baseline.conversion_rate.expected == pytest.approx(TRAFFIC.conversion_rate, rel=0.03)
    assert baseline.exited / baseline.users == pytest.approx(
        outcomes["exited"].is_not_null().mean(), rel=0.03
    )
    assert baseline.time_to_convert_s["p50"] == pytest.approx(conversion_times_s.median(), rel=0.04)
    assert baseline.mean_time_to_convert_s.expected == pytest.approx(conversion_times_s.mean(), rel=0.04)


@pytest.mark.slow
def test_rate_and_difference_intervals_have_90_percent_coverage():
    is_covered = []
    for seed in range(60):
        traffic = Traffic(people=4_000, seed=seed, clicking_share=0)
        model = fit_first_funnel(load_source(traffic.events(), by="device").snapshot)
        simulation = run_scenario(model, users=20_000, seed=seed, rates={"lead": 0.8})
        what_if_rate = sum(device.share * 0.8 * np.prod(device.rates[1:]) for device in traffic.devices)
        true_values = traffic.conversion_rate, what_if_rate - traffic.conversion_rate
        intervals = simulation.baseline.conversion_rate, simulation.difference.conversion_rate
        is_covered.append(
            [
                interval.low <= value <= interval.high
                for interval, value in zip(intervals, true_values, strict=True)
            ]
        )
    # 0.8 is 2.5 standard errors below 0.9. A coverage of 1 would indicate intervals that are too wide.
    assert all(0.8 <= coverage < 1 for coverage in np.mean(is_covered, axis=0))


def test_where_filter_samples_only_matching_segments(model):
    baseline = run_scenario(model, where={"device": "Desktop", "weekday": ["monday", "Friday"]}).baseline
    assert baseline.conversion_rate.expected == pytest.approx(TRUE_RATES["desktop"], rel=0.06)


def test_seed_determines_the_result(model):
    assert run_scenario(model, seed=1) == run_scenario(model, seed=1)
    assert run_scenario(model, seed=1).baseline != run_scenario(model, seed=2).baseline


@pytest.mark.parametrize(
    ("change", "expected_factor"),
    [
        ({"rate_factors": {"opportunity": 1.2}}, 1.2),
        ({"rates": {"complete": 0}}, 0),
        ({"traffic": 1.5}, 1.5),
        ({"traffic": 0}, 0),
        ({"mix": {"device": {"desktop": 1}}}, TRUE_RATES["desktop"] / TRAFFIC.conversion_rate),
    ],
)
def test_what_if_scales_conversions(model, change, expected_factor):
    simulation = run_scenario(model, **change)
    baseline, what_if = simulation.baseline.converted, simulation.what_if.converted
    difference = simulation.difference.converted
    assert what_if.expected == pytest.approx(expected_factor * baseline.expected, rel=0.04)
    assert difference.expected == what_if.expected - baseline.expected
    assert difference.low * difference.high > 0


def test_double_speed_halves_the_time_to_convert(model):
    simulation = run_scenario(model, speeds=dict.fromkeys(TRAFFIC.steps[1:], 2))
    expected_median_s = simulation.baseline.time_to_convert_s["p50"] / 2
    assert simulation.what_if.time_to_convert_s["p50"] == pytest.approx(expected_median_s, rel=0.02)


def test_low_speed_loses_conversions_to_the_window(model):
    simulation = run_scenario(model, speeds={"complete": 0.1})
    assert simulation.what_if.converted.expected < 0.7 * simulation.baseline.converted.expected


def test_identity_what_if_has_zero_difference(model):
    difference = run_scenario(model, rate_factors={"lead": 1}).difference.converted
    assert (difference.low, difference.expected, difference.high) == (0, 0, 0)


@pytest.mark.parametrize(
    ("file_name", "read_frame"), [("users.csv", pl.read_csv), ("users.parquet", pl.read_parquet)]
)
def test_exported_users_match_the_summary(snapshot, tmp_path, file_name, read_frame):
    summary = run_simulation(snapshot, Scenario(users=150_000, traffic=1.2), tmp_path / file_name).what_if
    rows = read_frame(tmp_path / file_name)
    assert rows["user"].to_list() == list(range(1, 180_001))
    assert dict(rows["outcome"].value_counts().rows()) == {
        "converted": summary.converted.expected,
        "exited": summary.exited,
        "timed out": summary.timed_out,
    }
    assert rows["step_4_s"].mean() == pytest.approx(summary.mean_time_to_convert_s.expected)
    assert (rows["step_3_s"] >= rows["step_2_s"]).all()
    assert (rows["device"] == "mobile").mean() == pytest.approx(0.55, abs=0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"where": {"device": "phone"}}, "'phone'; choose one of: mobile"),
        ({"where": {"hour": 9}}, "add 'hour' to the setting `by`"),
        ({"rates": {"session": 0.5}}, "choose one of: lead"),
        ({"rates": {"lead": 1.5}}, "rates.lead.*1.5"),
        ({"speeds": {"lead": 0}}, "speeds.lead"),
        ({"users": 10**9, "traffic": 2}, "at most 1,000,000,000, not 2,000,000,000"),
        ({"mix": {"device": {"mobile": 0.7, "tablet": 0.7}}}, "add up to 1.4, which is more than 1"),
        ({"mix": {"device": {"mobile": 0.1, "tablet": 0.1, "desktop": 0.1}}}, "must add up to 1"),
        (
            {"where": {"device": "mobile"}, "mix": {"device": {"tablet": 1}}},
            "exclude every user with 'tablet'",
        ),
    ],
)
def test_invalid_scenario_error_names_the_cause(model, fields, message):
    with pytest.raises(SettingError, match=message):
        run_scenario(model, **fields)


def test_simulator_rejects_a_model_with_too_little_data():
    with pytest.raises(InputError, match="too little data"):
        run_scenario(fit_first_funnel(load_snapshot_at(build_log([0, 0], [1, 1]), 2)))


def test_request_reply_matches_a_direct_simulation(model):
    reply = json.loads(
        handle_simulation_request(b'{"id": "a", "users": 400000, "traffic": 2}', {"signup": model})
    )
    assert (reply["id"], reply["error"]) == ("a", None)
    assert reply["simulation"]["what_if"]["converted"] == vars(
        run_scenario(model, traffic=2).what_if.converted
    )


@pytest.mark.parametrize(
    ("request_json", "request_id", "message"),
    [
        (b"\xff{", None, "Invalid JSON"),
        (b"[" * 100_000, None, "Invalid JSON"),
        (b'{"id": "b", "users": 10000001}', "b", "at most 10,000,000"),
        (b'{"id": 7, "colour": 1}', "7", "colour"),
        (b'{"traffic": NaN}', None, "finite"),
        (
            b'{"id": "c", "funnel": "other"}',
            "c",
            "funnel 'other' has no model yet; funnels with a model: signup",
        ),
    ],
    ids=["not JSON", "deeply nested", "too large", "unknown field", "NaN", "unknown funnel"],
)
def test_invalid_request_gets_an_error_reply(model, request_json, request_id, message):
    reply = json.loads(handle_simulation_request(request_json, {"signup": model}))
    assert (reply["id"], reply["simulation"]) == (request_id, None)
    assert message in reply["error"]


def test_simulate_command_segments_a_file_by_the_scenario_dimensions(events_path):
    flags = [
        "--where",
        "weekday=Monday",
        "--mix",
        "device=mobile:30%",
        "--rate",
        "out=+10%",
        "--traffic",
        "2",
    ]
    document = json.loads(run_command("simulate", events_path, *flags, "--json"))
    expected = stream.simulate(
        events_path,
        steps=",".join(SPECIAL_STEPS),
        where={"weekday": "Monday"},
        mix={"device": {"mobile": 0.3}},
        rate_factors={"out": 1.1},
        traffic=2,
    ).difference.converted
    assert document["difference"]["converted"] == vars(expected)
    assert f"{expected.expected:+,.0f}" in run_command("simulate", events_path, *flags)


def test_step_names_are_escaped_in_terminal_svg_and_csv_output(events_path, tmp_path):
    assert "in → <b>[red]" in run_command("waits", events_path, "--plot", tmp_path / "fit.svg")
    svg = ElementTree.parse(tmp_path / "fit.svg")
    assert "in → <b>[red]" in [element.text for element in svg.iterfind(".//{*}text")]
    assert len(svg.findall(".//{*}polyline")) == 9
    run_command("simulate", events_path, "--users", 100, "--output", tmp_path / "users.csv")
    assert "'=next" in pl.read_csv(tmp_path / "users.csv")["last_step"]


def test_forecast_and_backtest_text_output_matches_json(events_path):
    forecast, backtest = (
        json.loads(run_command(name, events_path, "--json")) for name in ("forecast", "backtest")
    )
    forecast_text, backtest_text = (run_command(name, events_path) for name in ("forecast", "backtest"))
    assert f"{forecast['pending']:,} pending users, {forecast['expected']:,.0f} (" in forecast_text
    assert f"held at {backtest['held']} of {len(backtest['cuts'])} cuts" in backtest_text


@pytest.mark.parametrize(
    ("command", "message"),
    [("forecast", "Too little data"), ("backtest", "Too little history"), ("waits", "0 of 0")],
)
def test_commands_report_empty_input(events_path, command, message):
    assert message in run_command(command, events_path, "--as-of", "2020-01-01")
