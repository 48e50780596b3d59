from functools import partial

import pytest

import stream
from stream.traffic import Traffic, encode_json_lines

API_FUNCTIONS = {
    "report": stream.report,
    "forecast": stream.forecast,
    "backtest": stream.backtest,
    "waits": stream.waits,
    "simulate": partial(stream.simulate, users=100),
    "attribute": stream.attribute,
    "chances": stream.chances,
    "explain": partial(stream.explain, "ana"),
}


@pytest.fixture(scope="module")
def events_path(tmp_path_factory):
    """A file with enough events to fit a model, and one record that is rejected."""
    path = tmp_path_factory.mktemp("events") / "events.jsonl"
    valid_record = (
        b'{"type": "signup_state", "user_id": "ana", "state": "session", "timestamp": "2026-01-05"}\n'
    )
    path.write_bytes(b"not JSON\n" + valid_record + encode_json_lines(Traffic(people=3_000).events()))
    return path


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", API_FUNCTIONS)
def test_callbacks_receive_progress_and_warnings(events_path, name):
    fractions, messages = [], []
    API_FUNCTIONS[name](events_path, progress=fractions.append, on_warning=messages.append)
    assert fractions[-1] == 1
    assert len(messages) == 1
    assert messages[0].startswith(f"rejected {events_path}, line 1:")


@pytest.mark.parametrize("name", API_FUNCTIONS)
def test_default_warning_is_attributed_to_caller(events_path, name):
    with pytest.warns(UserWarning, match="rejected") as warnings:
        API_FUNCTIONS[name](events_path)
    assert [warning.filename for warning in warnings] == [__file__]
