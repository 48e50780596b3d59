"""The settings of a command on an existing data directory."""

import asyncio

import pytest

from stream.broker import open_broker
from stream.cli.options import resolve_settings
from stream.client.bootstrap import bootstrap_pipeline, validate_rules_match
from stream.config.loader import parse_settings
from stream.config.rules import LiveSteps
from stream.errors import SettingError
from stream.store import open_store
from tests.support.data_directory import create_data_directory

STORED_VALUES = {
    "funnels": [
        {"name": "checkout", "steps": "cart,paid", "window": "1d", "hold": "sku", "count": "journeys"},
        {
            "name": "trial",
            "steps": ["visit", {"event": "plan", "where": {"seats": {"above": 2}}}],
            "window": "2d",
        },
    ],
    "by": "os",
    "zone": "Asia/Tokyo",
    "lookback": "3d",
    "mapping": {"user": "uid", "time": "at", "fields": {"os": "device.os"}},
    "mappings": [{"sources": "web", "preset": "segment"}],
    "shards": 3,
    "inputs": "web,app",
}


def bootstrap_directory(settings):
    """Create the pipeline of `settings` unless it exists, and return its live generation."""
    create_data_directory(settings.data_dir)
    return asyncio.run(
        bootstrap_pipeline(open_broker(settings), open_store(settings), settings)
    ).get_generation()


@pytest.fixture
def stored_generation(tmp_path):
    return bootstrap_directory(parse_settings(STORED_VALUES | {"data_dir": tmp_path}))


def test_command_without_settings_has_the_stored_rules(tmp_path, stored_generation):
    settings = resolve_settings({"data_dir": tmp_path})
    assert (settings.rules, settings.inputs) == (stored_generation.rules, ("web", "app"))
    validate_rules_match(settings, stored_generation, [])


@pytest.mark.parametrize(
    ("overrides", "expected_changes"),
    [
        ({"window": "7d"}, {"window": "7d"}),
        ({"time": "sent"}, {"time": "sent"}),
        ({"by": ""}, {"by": []}),
        ({"shards": "1", "inputs": "web"}, {"shards": 1, "inputs": "web"}),
        # Valid only because of the stored windows and lookback.
        ({"retention": "4d"}, {"retention": "4d"}),
        ({"reset": "by,zone,inputs,shards"}, {"by": [], "zone": "UTC", "inputs": [], "shards": 1}),
        ({"reset": "hold,window"}, {"hold": None, "window": "30d"}),
        ({"reset": "user,mappings"}, {"user": None, "mappings": []}),
        ({"reset": "mapping", "user": "id"}, {"mapping": {"user": "id"}}),
        ({"reset": "funnels", "steps": "a,b"}, {"funnels": [{"steps": "a,b"}]}),
    ],
)
def test_only_given_and_reset_settings_change(tmp_path, stored_generation, overrides, expected_changes):
    expected = parse_settings(STORED_VALUES | expected_changes | {"data_dir": tmp_path})
    assert dict(resolve_settings({"data_dir": tmp_path, **overrides})) == dict(expected)


def test_config_file_and_environment_override_stored_rules(tmp_path, stored_generation, monkeypatch):
    (config := tmp_path / "config.yaml").write_text("funnels: [{name: other, steps: [a, b]}]")
    monkeypatch.setenv("FUNNELSTREAM_ZONE", "UTC")
    settings = resolve_settings({"data_dir": tmp_path, "config": config})
    assert ([funnel.name for funnel in settings.funnels], settings.zone, settings.by) == (
        ["other"],
        "UTC",
        ("os",),
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"steps": "a,b"}, "every stored funnel .checkout, trial."),
        ({"reset": "windw"}, "did you mean 'window'"),
    ],
)
def test_ambiguous_steps_and_unknown_reset_name_are_errors(tmp_path, stored_generation, overrides, message):
    with pytest.raises(SettingError, match=message):
        resolve_settings({"data_dir": tmp_path, **overrides})


def test_stored_live_steps_require_their_recipe_or_a_reset(tmp_path):
    settings = parse_settings({"data_dir": tmp_path, "live_recipe": __file__})
    bootstrap_directory(settings.with_live_steps(LiveSteps(digest="1234")))
    with pytest.raises(SettingError, match="set `live_recipe`"):
        bootstrap_directory(resolve_settings({"data_dir": tmp_path}))
    assert resolve_settings({"data_dir": tmp_path, "reset": "live_recipe"}).live_steps is None
