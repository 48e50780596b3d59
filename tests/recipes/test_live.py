import json

import numpy as np
import polars as pl
import pytest

import stream
from stream.agents.route.live_checks import create_live_check_runner
from stream.columnar.string_array import StringArray
from stream.common.time import get_current_time_us
from stream.config.loader import load_settings
from stream.config.rules import LiveSteps, Rules
from stream.errors import StateError
from stream.events.decode import Decoder
from stream.events.readers.event_reader import read_records
from stream.events.transform_decoder import create_decoder
from stream.traffic import Traffic, encode_json_lines
from stream.transforms.errors import RecipeError
from stream.transforms.live_recipe import attach_live_recipe
from tests.support.cluster import get_comparable_counts
from tests.support.event_builders import make_purchase, make_state
from tests.support.polling import wait_until
from tests.support.threaded_server import ThreadedServer

RECIPE = """
configs: {transform_files: user_code.py}
steps:
  - name: no staff
    transform: {name: filter, where: "email IS NULL OR email NOT LIKE '%@ours'"}
    reads: email
  - {transform: tier, reads: seats, in: signup-states}
  - transform: {name: derive, columns: {value: value * 2}}
    in: purchases
    checks:
      - function: {name: count_missing_cols, columns: order_id, max: 0}
"""
USER_CODE = """
import polars as pl

def tier(events):
    return events.with_columns(tier=pl.when(pl.col("seats").cast(int) > 9).then(pl.lit("large")))
"""
EVENTS = [
    make_state("ana", "session", 0, seats=50),
    make_state("bo", "session", 0, seats="many"),
    make_state("staff", "session", 0, email="cy@ours"),
    make_state("dé", "session", 0, seats=2, email="d@theirs"),
    make_state(None, "session", 0),
    make_purchase("ana", "Team", 1, value="10.000001"),
]


def load_attached_settings(**options):
    return attach_live_recipe(load_settings(**options))


def create_live_decoder(settings):
    return create_decoder(settings.rules, settings.get_live_transform(settings.rules))


@pytest.fixture
def live_options(write_file):
    write_file("user_code.py", USER_CODE)
    return {"live_recipe": write_file("live.yaml", RECIPE), "by": "tier"}


@pytest.fixture
def events_file(write_file):
    return write_file("events.jsonl", "".join(json.dumps(event) + "\n" for event in EVENTS))


def test_steps_apply_to_files_and_failure_rejects_only_its_event(live_options, events_file):
    with pytest.warns(UserWarning, match=r"\w") as warned:
        report = stream.report(events_file, **live_options)
    assert "line 2: the live step 'tier' failed" in str(warned[0].message)
    assert "user_code.py, line 4" in str(warned[0].message)
    entered = {segment.values["tier"]: segment.steps[0].reached for segment in report.funnels[0].segments}
    assert entered == {"large": 1, "(none)": 1}
    assert (report.events.rejected, report.events.filtered) == (2, 1)
    assert str(report.ads[0].revenue) == "20.000002"


def list_comparable_events(decoded):
    rows, ids, attribute_sets = (
        decoded.events.rows,
        decoded.events.ids.to_bytes(),
        decoded.events.attribute_sets.to_bytes(),
    )
    return sorted(
        (
            ids[row["person"]],
            *row.tolist()[:4],
            attribute_sets[row["attribute_set_id"]] if row["attribute_set_id"] >= 0 else b"",
        )
        for row in rows
    )


def decode_records(decoder, records):
    return decoder.decode_json(StringArray.from_bytes(records), np.full(len(records), get_current_time_us()))


def test_results_do_not_depend_on_batching(live_options, events_file):
    decoder, records = (
        create_live_decoder(load_attached_settings(**live_options)),
        events_file.read_bytes().splitlines(),
    )
    batch_result, single_results = (
        decode_records(decoder, records),
        [decode_records(decoder, [record]) for record in records],
    )
    assert list_comparable_events(batch_result) == sorted(
        row for result in single_results for row in list_comparable_events(result)
    )
    assert batch_result.rejected == [
        (index, result.rejected[0].reason) for index, result in enumerate(single_results) if result.rejected
    ]
    assert batch_result.filtered == sum(result.filtered for result in single_results) == 1


@pytest.mark.parametrize("steps", ["steps: [transform: {name: filter, where: 1 = 1}]", "checks: [get_dim]"])
def test_no_op_recipe_leaves_events_unchanged(write_file, steps):
    settings = load_attached_settings(live_recipe=write_file("live.yaml", steps), by="device,value")
    rules = settings.rules
    records = encode_json_lines(Traffic(people=300).events()).splitlines()
    assert list_comparable_events(
        decode_records(create_live_decoder(settings), records)
    ) == list_comparable_events(decode_records(Decoder(rules), records))
    assert (rules.live_steps is None) == steps.startswith("checks")


def test_send_retains_properties_that_steps_read(live_options):
    mapping = {"event": "what", "properties": "has.<name>", "fields": {"user_id": "who", "timestamp": "at"}}
    settings = load_attached_settings(**live_options, mapping=mapping)
    rows = [
        {"who": "a", "at": "2026-01-01", "what": "session", "has": {"email": f"a@{domain}"}}
        for domain in ("ours", "x")
    ]
    [chunk] = read_records(pl.DataFrame(rows), settings.rules, now_us=get_current_time_us())
    decoded = decode_records(create_live_decoder(settings), chunk.records.to_bytes())
    assert (len(decoded.events), decoded.filtered) == (1, 1)


def test_fingerprint_depends_on_transform_code_but_not_checks(live_options, write_file):
    original_rules = load_attached_settings(**live_options).rules
    write_file("live.yaml", RECIPE + "checks: [get_dim]")
    assert load_attached_settings(**live_options).find_rule_differences(original_rules) == []
    write_file("user_code.py", USER_CODE.replace("9", "99"))
    assert (
        "live_steps digest" in load_attached_settings(**live_options).find_rule_differences(original_rules)[0]
    )
    assert "user_code" not in original_rules.model_dump_json()


def test_decoding_without_code_of_stored_live_steps_raises(events_file):
    decoder = create_decoder(Rules(live_steps=LiveSteps(digest="from a catalog")))
    with pytest.raises(StateError, match="set live_recipe"):
        decode_records(decoder, events_file.read_bytes().splitlines())


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("events.unique('user_id')", "not row-wise"),
        ("events.filter(pl.col('value') > pl.col('value').mean())", "not row-wise"),
        ("events.filter(pl.col('email') == 'x')", "named in `reads`"),
        ("events.with_columns(plan=pl.lit('x'))", "unused column 'plan'"),
        ("events.drop('ad')", "dropped ad"),
        ("events.with_columns(user_id=pl.lit('x'))", "nor change"),
        ("pl.concat([events, events])", "may not add rows"),
    ],
)
def test_unsafe_step_is_rejected_when_recipe_loads(write_file, body, expected_message):
    write_file("user_code.py", f"import polars as pl\ndef user_transform(events):\n    return {body}")
    recipe = write_file(
        "live.yaml", "configs: {transform_files: user_code.py}\nsteps:\n  - transform: user_transform"
    )
    with pytest.raises(RecipeError, match=f"line 3: .*{expected_message}"):
        load_attached_settings(live_recipe=recipe)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_server_matches_file_report_and_serves_check_results(live_options, events_file, tmp_path):
    with ThreadedServer(tmp_path / "server", **live_options) as server:
        for line in events_file.read_bytes().splitlines(keepends=True):
            server.ingest_events(line)
        expected = stream.report(events_file, **live_options).to_dict()
        assert get_comparable_counts(server.get_json("report")) == get_comparable_counts(expected)
        assert any(
            "live step 'tier'" in reject["reason"] for reject in server.get_json("pipeline")["rejects"]
        )

        def assert_step_statistics():
            steps = server.get_json("live-checks")["steps"]
            row_counts = [(step["rows_in"], step["rows_out"], step["refused"]) for step in steps]
            assert row_counts == [(5, 4, 0), (3, 2, 1), (1, 1, 0)]
            return steps[-1]["checks"][0]

        check = wait_until(assert_step_statistics)
    assert (check["verdict"], check["breaches"]) == ("failed", 1)


def test_user_code_runs_only_when_recipe_is_attached(live_options, write_file, tmp_path):
    marker_path = tmp_path / "executed"
    write_file("user_code.py", f"{USER_CODE}\nopen({str(marker_path)!r}, 'w').close()")
    settings = load_settings(**live_options)
    assert not marker_path.exists()
    with pytest.raises(RuntimeError, match="not attached"):
        settings.find_rule_differences(Rules())
    assert attach_live_recipe(settings).rules.live_steps.reads == ("email", "seats")
    assert marker_path.exists()


def test_worker_uses_recipe_version_that_matches_generation(live_options, write_file, events_file):
    worker_settings = load_attached_settings(**live_options)
    write_file("user_code.py", USER_CODE.replace("large", "huge"))
    new_rules = load_attached_settings(**live_options).rules
    # Another `Settings` object has loaded the new version, which must not make it visible here.
    assert worker_settings.get_live_transform(new_rules) is None
    for rules, expected_tier in ((worker_settings.rules, b"large"), (new_rules, b"huge")):
        decoder = create_decoder(rules, create_live_check_runner(worker_settings, rules))
        decoded = decode_records(decoder, events_file.read_bytes().splitlines())
        assert expected_tier in b"".join(decoded.events.attribute_sets.to_bytes())
    assert create_live_check_runner(worker_settings, Rules(live_steps=LiveSteps(digest="unknown"))) is None
