"""The options that several commands share, and the flags that override settings."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from stream.config.settings import Settings

# Each flag is (setting name, metavar, help text).
SettingFlags = tuple[tuple[str, str, str], ...]
# The values of the setting flags that were passed, by setting name.
Overrides = dict[str, Any]
Command = Callable[..., None]

CONFIG_FLAGS: SettingFlags = (("config", "FILE", "A YAML file of settings."),)
MAPPING_FLAGS: SettingFlags = (
    ("user", "COL", "The column with the user's id."),
    ("time", "COL", "The column with the event's time."),
    ("event", "COL", "The column with the event's name."),
    ("time_format", "FORMAT", "The timestamp format: a pattern such as '%d/%m/%Y %H:%M', excel or epoch."),
    ("preset", "NAME", "Read the records of segment, posthog, ga4, snowplow, mixpanel or amplitude."),
    ("columns", "A,B,C", "The names of the columns, for a file with no header."),
    ("zone", "ZONE", "The time zone of days, and of times with no offset (default UTC)."),
)
ENCODING_HELP = "The encoding of text files, such as cp1252 or utf-16 (default utf-8)."
# For the commands that read files.
COLUMN_FLAGS: SettingFlags = (*MAPPING_FLAGS, ("encoding", "NAME", ENCODING_HELP))
FUNNEL_FLAGS: SettingFlags = (
    ("steps", "A,B,C", "The funnel's steps (default session,lead,opportunity,complete)."),
    ("exits", "A,B", "Events that end an attempt."),
    ("window", "DURATION", "The time allowed from step 1 (default 30d)."),
    (
        "ordering",
        "loose|strict|any",
        "Whether other events may come between steps, or none, or order is free.",
    ),
    ("hold", "COL", "A property that must be the same at every step."),
    ("count", "users|journeys", "What to count (default users)."),
    ("by", "COL", "A property to segment by, or weekday, hour, campaign, channel or ad. Repeatable."),
    ("lookback", "DURATION", "How long a click can earn credit (default 30d)."),
)
_NAMESPACE_FLAG = ("namespace", "NAME", "The prefix of every topic and group, and the name of the keyspace.")
_DATA_DIR_FLAG = ("data_dir", "DIR", "The data directory of `serve`, instead of Kafka and Cassandra.")
KAFKA_FLAGS: SettingFlags = (("kafka", "HOST:PORT", "Kafka's address."), _DATA_DIR_FLAG, _NAMESPACE_FLAG)
CASSANDRA_FLAGS: SettingFlags = (
    ("cassandra", "HOST:PORT", "Cassandra's address."),
    _DATA_DIR_FLAG,
    _NAMESPACE_FLAG,
)
CLUSTER_FLAGS: SettingFlags = (*KAFKA_FLAGS, *CASSANDRA_FLAGS)
GENERATION_FLAGS: SettingFlags = (("generation", "N", "Read this generation instead of the live one."),)
PARTITIONING_FLAGS: SettingFlags = (
    ("inputs", "A,B", "The topics to read (default signup-states,ad-clicks,purchases)."),
    ("shards", "N", "The number of shards, which is also the maximum number of workers (default 8)."),
)
RESET_FLAGS: SettingFlags = (
    ("reset", "A,B", "Settings that take their default, instead of their stored value. Repeatable."),
)
WORKER_FLAGS: SettingFlags = (
    *PARTITIONING_FLAGS,
    *RESET_FLAGS,
    ("clock", "events|wall", "What advances time (default events)."),
    ("refit_every", "DURATION", "The interval between model refits (default 10s)."),
    (
        "retention",
        "DURATION",
        "Evict the history, but not the counts, of people inactive for this long (default never).",
    ),
    ("data_dir", "DIR", "The data directory of `serve`. With Kafka, only scratch space for histories."),
)
_REPEATABLE_FLAGS = ("by", "reset")

FilesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE",
        help="CSV, TSV, JSON, JSON Lines, Parquet or xlsx, "
        "gzipped or not; a directory or a glob; or - for standard input.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsOfOption = Annotated[
    str | None,
    typer.Option("--as-of", metavar="TIME", help="Evaluate as of this time, and ignore later events."),
]
RejectsOption = Annotated[
    Path | None,
    typer.Option("--rejects", metavar="FILE", help="Write every rejected record here, as JSON Lines."),
]
FunnelOption = Annotated[
    str | None, typer.Option("--funnel", metavar="NAME", help="The funnel (default the first).")
]
FromDayOption = Annotated[
    str | None, typer.Option("--from", metavar="DAY", help="The first day of entry to count.")
]
ToDayOption = Annotated[
    str | None, typer.Option("--to", metavar="DAY", help="The last day of entry to count.")
]
SeedOption = Annotated[
    int, typer.Option("--seed", metavar="N", min=0, max=2**63 - 1, help="Equal seeds give equal results.")
]
ExportOption = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="Write a row for each person, as .csv or .parquet."),
]


def format_flag(setting_name: str) -> str:
    """Return the flag for `setting_name`.

    >>> format_flag("data_dir")
    '--data-dir'
    """
    return f"--{setting_name.replace('_', '-')}"


def add_setting_flags(*flag_groups: SettingFlags) -> Callable[[Command], Command]:
    """Return a decorator that adds `--config` and `flag_groups` to a command.

    The command receives the flags that were passed in its keyword argument `overrides`. If a setting is in several
    groups, the last help text applies.
    """
    flags = {name: (metavar, text) for group in (CONFIG_FLAGS, *flag_groups) for name, metavar, text in group}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            overrides = {name: value for name in flags if (value := arguments.pop(name)) is not None}
            overrides |= {name: ",".join(overrides[name]) for name in _REPEATABLE_FLAGS if name in overrides}
            command(overrides=overrides, **arguments)

        parameters = [
            parameter
            for name, parameter in inspect.signature(command).parameters.items()
            if name != "overrides"
        ]
        for name, (metavar, text) in flags.items():
            value_type: Any = list[str] | None if name in _REPEATABLE_FLAGS else str | None
            option = typer.Option(format_flag(name), metavar=metavar, help=text, rich_help_panel="Settings")
            parameters.append(
                inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=None,
                    annotation=Annotated[value_type, option],
                )
            )
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def collect_explicit_values(overrides: Overrides) -> dict[str, Any]:
    """Return the unvalidated setting values from `overrides`, the environment and the config file."""
    from stream.config.loader import collect_setting_values

    return collect_setting_values(**{name: value for name, value in overrides.items() if name != "reset"})


def resolve_settings(overrides: Overrides, *, inherits_rules: bool = True) -> Settings:
    """Return the settings from `overrides`, the environment and the config file, with the live recipe loaded.

    With `inherits_rules`, a rule that none of those sets has its value in the live generation, if there is one.
    """
    from stream.transforms.settings_loader import parse_settings_with_recipe

    reset_names = overrides.get("reset", "").replace("-", "_").replace(",", " ").split()
    values = collect_explicit_values(overrides)
    if inherits_rules:
        import logging

        from stream.client.stored_settings import add_stored_values

        # Logging is not configured yet, so a connection failure would be printed in addition to being raised.
        logging.getLogger("aiokafka").addHandler(logging.NullHandler())
        values = add_stored_values(values, reset_names)
    return parse_settings_with_recipe(values)
