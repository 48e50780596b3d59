"""The `provision` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.options import (
    CLUSTER_FLAGS,
    PARTITIONING_FLAGS,
    JsonOption,
    Overrides,
    add_setting_flags,
    resolve_settings,
)
from stream.cli.output import print_json, print_lines, print_warning
from stream.cli.process_setup import log_to_stderr
from stream.errors import SettingError

if TYPE_CHECKING:
    from stream.config.settings import Settings

_SECTION_HEADERS = {
    "topics": "# Topics. Set KAFKA to the tools' options: --bootstrap-server HOST:PORT --command-config FILE",
    "acls": "# ACLs",
    "cql": "-- CQL. Check the data centre's name and the number of replicas.",
}


@add_setting_flags(CLUSTER_FLAGS, PARTITIONING_FLAGS)
def run_provision(
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the commands, and change nothing.")
    ] = False,
    principal: Annotated[
        str | None,
        typer.Option(
            "--principal", metavar="User:NAME", help="The workers' Kafka principal, to create ACLs for."
        ),
    ] = None,
    role: Annotated[
        str | None,
        typer.Option("--role", metavar="NAME", help="The workers' Cassandra role, to grant permissions to."),
    ] = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Create the topics and tables and grant access to them, so that workers need no admin permissions."""
    import asyncio

    from stream.admin.provision import (
        build_provision_commands,
        provision_cassandra,
        provision_kafka,
        resolve_generation,
    )
    from stream.broker.kafka.broker import KafkaBroker
    from stream.store.cassandra import CassandraStore

    settings = resolve_settings(overrides, inherits_rules=False)
    log_to_stderr()
    if principal and ":" not in principal:
        raise SettingError(f"--principal {principal!r} has no principal type; write User:{principal}")
    if print_only or as_json:
        generation = asyncio.run(
            resolve_generation(settings, KafkaBroker(settings) if settings.kafka else None)
        )
        sections = build_provision_commands(
            settings, generation, principal or "User:funnelstream", role or "funnelstream"
        )
        if as_json:
            print_json(sections)
        else:
            print_lines(
                line for name, lines in sections.items() for line in (_SECTION_HEADERS[name], *lines, "")
            )
        return
    require_server_address(settings, "; --print needs neither")
    if settings.kafka:
        topic_count = asyncio.run(provision_kafka(settings, KafkaBroker(settings), principal))
        print(
            f"Kafka has the {topic_count} topics"
            + (f", and {principal} has a worker's permissions" if principal else "")
        )
    if settings.cassandra:
        with CassandraStore(settings) as store:
            provision_cassandra(store, role)
        print(
            f"Cassandra has the tables of {store.keyspace}" + (f", and {role} may use them" if role else "")
        )


def require_server_address(settings: Settings, hint: str = "") -> None:
    """Raise `SettingError`, ending in `hint`, if `settings` name neither Kafka nor Cassandra. Warn if only one."""
    if not (settings.kafka or settings.cassandra):
        raise SettingError(f"give --kafka HOST:PORT, --cassandra HOST:PORT or both{hint}")
    if not (settings.kafka and settings.cassandra):
        print_warning(f"skipping {'Cassandra' if settings.kafka else 'Kafka'}, whose address was not given")
