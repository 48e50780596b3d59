import traceback
from datetime import timedelta

import pytest

from stream.config.loader import load_settings
from stream.errors import SettingError

SECRET = "hunter2-secret"


@pytest.fixture
def write_config(tmp_path):
    def write_settings_file(text):
        (tmp_path / "settings.yaml").write_text(text)
        return tmp_path / "settings.yaml"

    return write_settings_file


def test_flags_override_environment_which_overrides_file(write_config, monkeypatch):
    path = write_config("window: 1d\nlookback: 1d\nzone: Asia/Tokyo")
    monkeypatch.setenv("FUNNELSTREAM_WINDOW", "2d")
    monkeypatch.setenv("FUNNELSTREAM_LOOKBACK", "2d")
    settings = load_settings(path, window="3d", lookback=None)
    assert (settings.funnels[0].window.days, settings.lookback.days, settings.zone) == (3, 2, "Asia/Tokyo")


def test_environment_variable_selects_config_file(write_config, monkeypatch):
    monkeypatch.setenv("FUNNELSTREAM_CONFIG", str(write_config("by: [device, hour]")))
    assert load_settings().by == ("device", "hour")


def test_funnel_flag_applies_to_every_funnel(write_config):
    path = write_config("funnels:\n- {name: one, steps: [a, b], window: 1h}\n- {name: two, steps: [c, d]}")
    funnels = load_settings(path, count="journeys").funnels
    assert [(funnel.steps, funnel.window, funnel.count) for funnel in funnels] == [
        (("a", "b"), timedelta(hours=1), "journeys"),
        (("c", "d"), timedelta(days=30), "journeys"),
    ]


def test_column_flag_overrides_one_mapping_field(write_config):
    mapping = load_settings(write_config("mapping: {user: who, time: when}"), time="at").mapping
    assert (mapping.user, mapping.time) == ("who", "at")


def test_yaml_scalars_stay_strings(write_config):
    settings = load_settings(
        write_config("steps: [no, 010, null]\ncassandra_username: me\ncassandra_password: 0123")
    )
    assert settings.funnels[0].steps == ("no", "010", "null")
    assert settings.cassandra_password.get_secret_value() == "0123"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"windwo": "1d"}, "no setting 'windwo'; did you mean 'window'"),
        ({"window": "1M"}, "'1M' could be months or minutes"),
        ({"window": "soon"}, "window: 'soon' is not a duration"),
        ({"window": "0d"}, "window: must be above zero"),
        ({"steps": "only"}, "2 to 32 steps"),
        ({"steps": "a,b", "exits": "B"}, "'B' is both a step and an exit"),
        ({"count": "people"}, "count: .*'users' or 'journeys'"),
        ({"by": "device,device"}, "duplicate segment 'device'"),
        ({"zone": "Mars/Base"}, "zone: 'Mars/Base' is not a time zone"),
        ({"kafka": "host:99999"}, "kafka: 'host:99999' is not a plain HOST:PORT"),
        ({"namespace": "a;b"}, "namespace: 'a;b' must be"),
        ({"kafka_username": "me"}, "set all of kafka_sasl, kafka_username, kafka_password"),
        ({"config": "absent.yaml"}, "cannot read absent.yaml"),
    ],
)
def test_invalid_setting_is_named_in_error(flags, message):
    with pytest.raises(SettingError, match=message):
        load_settings(**flags)


@pytest.mark.parametrize(
    "text",
    [
        f"cassandra_password: {SECRET}",
        f"cassandra_password: [{SECRET}]",
        f'cassandra_password: "{SECRET}',
        f"cassandra_pasword: {SECRET}",
        f"cassandra: me:{SECRET}@localhost:9042",
        f"cassandra_password:{SECRET}",
        f"cassandra_password: *{SECRET}",
        f"cassandra_password: !{SECRET}",
    ],
)
def test_error_never_contains_secret(write_config, text):
    with pytest.raises(SettingError) as raised:
        load_settings(write_config(text))
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_serialized_settings_never_contain_secret():
    settings = load_settings(cassandra_username="me", cassandra_password=SECRET)
    assert (
        SECRET not in f"{settings} {settings!r} {settings.model_dump_json()} {settings.compute_fingerprint()}"
    )


def test_rule_differences_ignore_settings_that_do_not_affect_counts():
    stored = load_settings().rules
    assert (
        load_settings(count="journeys", window="720h", refit_every="1m").find_rule_differences(stored) == []
    )
    assert load_settings(window="7d", zone="Asia/Tokyo").find_rule_differences(stored) == [
        "funnel 'signup' window is 7d here and 30d there",
        "zone is Asia/Tokyo here and UTC there",
    ]


def test_yaml_alias_expansion_is_bounded(write_config, monkeypatch):
    monkeypatch.setattr("stream.config.yaml_loader.MAX_YAML_NODES", 1_000)
    levels = [f"a{level}: &a{level} [*a{level - 1}, *a{level - 1}]" for level in range(1, 12)]
    with pytest.raises(SettingError, match="more than 1,000 values"):
        load_settings(write_config("\n".join(["a0: &a0 x", *levels])))


def test_get_funnel_defaults_to_first_and_rejects_unknown_name():
    rules = load_settings(funnels=[{"name": "one"}, {"name": "two"}]).rules
    assert (rules.get_funnel().name, rules.get_funnel("two").name) == ("one", "two")
    with pytest.raises(SettingError, match="no funnel 'three'; choose one of: one, two"):
        rules.get_funnel("three")
