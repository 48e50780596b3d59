"""The `Settings` model: counting rules plus connection, server, alert and worker options."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, FilePath, PrivateAttr, SecretStr, model_validator

from stream.common.time import format_duration
from stream.config.alerts import AlertSettings
from stream.config.encoding import DEFAULT_ENCODING, Encoding
from stream.config.field_types import Duration, FrozenModel, Names
from stream.config.rules import LiveSteps, Rules

if TYPE_CHECKING:
    import polars as pl

type _LiveTransform = Callable[[pl.DataFrame], tuple[pl.DataFrame, dict[int, str]]]


def _validate_addresses(addresses: tuple[str, ...]) -> tuple[str, ...]:
    for address in addresses:
        match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", address)
        if not match or not 0 < int(match[1] or 1) < 65_536:
            # The text before an @ may contain a password.
            raise ValueError(f"{address.rpartition('@')[2]!r} is not a plain HOST:PORT")
    return addresses


def _validate_namespace(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,47}", name, re.ASCII):
        raise ValueError(f"{name!r} must be 1 to 48 letters, digits, underscores or hyphens")
    return name


def _validate_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[\w.~+/=-]{16,256}", token.get_secret_value(), re.ASCII):
        raise ValueError("it must be 16 to 256 letters, digits or ._~+/=-; try `openssl rand -hex 16`")
    return token


def _normalize_origins(origins: tuple[str, ...]) -> tuple[str, ...]:
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s@*]+/?", origin, re.IGNORECASE):
            raise ValueError(
                f"{origin!r} is not an origin; write it as https://shop.example.com, or * for any"
            )
    return tuple(origin.lower().rstrip("/") for origin in origins)


Token = Annotated[SecretStr, AfterValidator(_validate_token)]
Origins = Annotated[Names, AfterValidator(_normalize_origins)]
Addresses = Annotated[Names, AfterValidator(_validate_addresses)]
SaslMechanism = Annotated[
    Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], BeforeValidator(lambda value: str(value).upper())
]


class ConnectionSettings(FrozenModel):
    """The location of the broker and the store: Kafka and Cassandra, or SQLite files in `data_dir`."""

    namespace: Annotated[str, AfterValidator(_validate_namespace)] | None = None

    kafka: Addresses = ()
    kafka_replication: int | None = Field(default=None, ge=1)
    kafka_tls: bool = False
    kafka_ca_file: FilePath | None = None
    kafka_cert_file: FilePath | None = None
    kafka_key_file: FilePath | None = None
    kafka_sasl: SaslMechanism | None = None
    kafka_username: str | None = None
    kafka_password: SecretStr | None = None

    cassandra: Addresses = ()
    cassandra_replication: int | None = Field(default=None, ge=1)
    cassandra_datacenter: str | None = None
    cassandra_tls: bool = False
    # The host name to verify the nodes' certificates against, instead of each node's address.
    cassandra_tls_name: str | None = None
    cassandra_ca_file: FilePath | None = None
    cassandra_cert_file: FilePath | None = None
    cassandra_key_file: FilePath | None = None
    cassandra_username: str | None = None
    cassandra_password: SecretStr | None = None

    connect_timeout: Duration = timedelta(seconds=10)

    # Without Kafka and Cassandra, it contains the broker and the store. Otherwise it is only scratch space.
    data_dir: Path | None = None

    @property
    def is_embedded(self) -> bool:
        return bool(self.data_dir and not self.kafka and not self.cassandra)

    @property
    def embedded_directory(self) -> Path:
        """The directory of the embedded broker's and store's SQLite files."""
        return Path(self.data_dir or "", self.namespace or "")

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        for field_names in (
            ("kafka_sasl", "kafka_username", "kafka_password"),
            ("cassandra_username", "cassandra_password"),
        ):
            if len({getattr(self, name) is None for name in field_names}) > 1:
                raise ValueError(f"set all of {', '.join(field_names)}, or none")
        return self


class ServerSettings(FrozenModel):
    """The HTTP server's address, access control and limits."""

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, lt=65_536)
    write_key: Token | None = None
    read_token: Token | None = None
    # The CORS origins that may post events, and those that may read results.
    write_origins: Origins = ()
    read_origins: Origins = ()
    # The time allowed for receiving a request.
    request_timeout: Duration = timedelta(seconds=30)
    # The number of unprocessed events above which ingestion responds with status 429.
    max_lag: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _validate_tokens(self) -> Self:
        if self.write_key and self.write_key == self.read_token:
            raise ValueError("read_token must differ from write_key, which is visible in web pages")
        if "*" in self.read_origins and not self.read_token:
            raise ValueError(
                "read_origins * would let any web page read results; list the origins, or set read_token"
            )
        return self


class Settings(Rules, ConnectionSettings, ServerSettings, AlertSettings):
    """All settings of a process.

    Constructing them never executes user code. If `live_recipe` is set, the rules are incomplete until the host
    has called `stream.transforms.live_recipe.attach_live_recipe`.
    """

    inputs: Names = ()
    encoding: Encoding = DEFAULT_ENCODING
    # A recipe of row-wise transforms and checks to run on every batch of events.
    live_recipe: FilePath | None = None
    clock: Literal["events", "wall"] = "events"
    refit_every: Duration = timedelta(seconds=10)
    session_timeout: Duration = timedelta(seconds=10)
    # The URL may contain credentials.
    archive: SecretStr | None = None
    archive_every: Duration = timedelta(minutes=10)
    skip_expired: bool = False
    snapshot_every: int = Field(default=200_000, ge=1)
    # The history of a person who is inactive for longer is evicted. Their aggregates are retained.
    retention: Duration | None = None

    # The loaded versions of `live_recipe` by digest, or None until it is attached. Never serialized.
    _live_transforms: dict[str, _LiveTransform] | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _validate_alerts(self) -> Self:
        self.validate_thresholds(self.funnels)
        return self

    @model_validator(mode="after")
    def _validate_retention(self) -> Self:
        max_window = max(self.lookback, *(funnel.window for funnel in self.funnels))
        if self.retention and self.retention <= max_window:
            raise ValueError(
                f"retention is {format_duration(self.retention)}, and must be longer than every window and "
                f"the lookback ({format_duration(max_window)})"
            )
        return self

    @property
    def cache_directory(self) -> Path:
        """The directory for the scratch files of memory-mapped histories."""
        return (
            self.data_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "funnelstream"
        )

    @property
    def has_unattached_live_recipe(self) -> bool:
        return self.live_recipe is not None and self._live_transforms is None

    @property
    def rules(self) -> Rules:
        """The counting rules alone."""
        if self.has_unattached_live_recipe:
            # Rules without `live_steps` would silently count events that the recipe filters or changes.
            raise RuntimeError(f"live_recipe {self.live_recipe} is not attached; call attach_live_recipe")
        return Rules(**{name: getattr(self, name) for name in Rules.model_fields})

    def with_live_steps(self, live_steps: LiveSteps | None) -> Self:
        """Return a copy in which `live_recipe` is attached and has the identity `live_steps`."""
        settings = self.model_copy(update={"live_steps": live_steps})
        settings._live_transforms = {}
        return settings

    def cache_live_transform(self, live_steps: LiveSteps, transform: _LiveTransform) -> None:
        """Store `transform` as the code of `live_steps`, for `get_live_transform`."""
        assert self._live_transforms is not None, "live_recipe is not attached"
        self._live_transforms[live_steps.digest] = transform

    def get_live_transform(self, rules: Rules) -> _LiveTransform | None:
        """Return the loaded code of `rules.live_steps`, or None if there are none or their code is not loaded."""
        if rules.live_steps is None or self._live_transforms is None:
            return None
        return self._live_transforms.get(rules.live_steps.digest)

    def find_rule_differences(self, stored_rules: Rules) -> list[str]:
        """Return a description of each setting that would count differently from `stored_rules`."""
        local, stored = self.rules.compute_fingerprint(), stored_rules.compute_fingerprint()
        return [text for name in local for text in _describe_differences(name, local[name], stored[name])]


def _describe_differences(name: str, local: Any, stored: Any) -> list[str]:
    if local == stored:
        return []
    if name == "funnels" and len(local) == len(stored):
        children = [
            (f"funnel {local_funnel['name']!r}", local_funnel, stored_funnel)
            for local_funnel, stored_funnel in zip(local, stored, strict=True)
        ]
    elif isinstance(local, dict) and local.keys() == stored.keys():
        children = [(f"{name} {key}", local[key], stored[key]) for key in local]
    else:
        return [f"{name} is {local} here and {stored} there"]
    return [text for child in children for text in _describe_differences(*child)]
