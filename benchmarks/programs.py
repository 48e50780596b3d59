"""The programs under test. To add one, subclass `Program` and list it in `PROGRAMS`."""

import asyncio
import hashlib
import json
import shutil
import subprocess
import sys
import venv
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from types import MappingProxyType

from benchmarks.peers.job import AD_COUNTS_FILE
from benchmarks.processes import ROOT
from benchmarks.stored import PipelineCounts, count_stored_events, read_transition_counters
from benchmarks.workloads import SETTINGS, JobResult
from stream.config.rules import Rules
from stream.store import open_store
from stream.store.cql_schema import TRANSITION_COUNTS
from tests.servers.jars import copy_jars, find_java_17

_BUILD_DIRECTORY = ROOT / "build" / "peers"


class Program(ABC):
    """One run of a program, from `environment.source` to `environment.sink`. Only throughput runs have a `backlog`."""

    label: str
    guarantee = "exactly once"
    process_count = 1
    variables = MappingProxyType({})
    # A slow program is stopped before it has drained a full backlog.
    is_slow = False

    def __init__(self, environment, backlog=None):
        self.environment, self.backlog = environment, backlog
        self.directories = [environment.directory / str(index) for index in range(self.process_count)]

    def build_commands(self):
        for directory in self.directories:
            directory.mkdir()
        return [self.build_command(directory) for directory in self.directories]

    @abstractmethod
    def build_command(self, directory):
        """Install missing dependencies, and return the command of the process that keeps its state in `directory`."""

    @abstractmethod
    async def is_ready(self):
        """Return whether the partition assignment is final."""

    @abstractmethod
    async def read_progress(self):
        """Return the number of input events that the output accounts for."""

    @abstractmethod
    def is_warm(self, event_count):
        """Return whether the warm-up is complete at a progress of `event_count`."""

    @abstractmethod
    def is_finished(self, event_count):
        """Return whether timing stops at a progress of `event_count`."""

    async def has_committed(self):
        return True

    @abstractmethod
    async def read_result(self):
        """Return the `JobResult`. This is called after the processes have exited."""

    @property
    def expected_result(self):
        return self.backlog.workload.expected_result

    def close(self):  # noqa: B027
        pass


class Funnelstream(Program):
    label = "funnelstream, 1 worker"

    def __init__(self, environment, backlog=None):
        super().__init__(environment, backlog)
        self._settings = backlog.workload.settings if backlog else SETTINGS
        self._shard_count = Rules(**self._settings).shards
        # Computed eagerly, so that it does not compete with the worker for CPU.
        self._expected_counts = backlog and backlog.expected_counts
        self._stored_event_count = 0
        self.store = open_store(environment.connections)
        self.store.create_missing_tables()

    def build_command(self, directory):
        config_path = directory / "settings.yaml"
        connections = self.environment.connections.model_dump(exclude_defaults=True)
        config_path.write_text(json.dumps(self._settings | connections | {"data_dir": str(directory)}))
        return [sys.executable, "-m", "stream", "worker", "--config", config_path]

    async def is_ready(self):
        group = self.environment.broker.names.get_client_id(1, "workers")
        return await self.environment.is_group_balanced(group, self.process_count)

    async def read_progress(self):
        # A query takes about 15 ms of Cassandra's CPU, so the timed interval has none until the sink is complete.
        transition_count = sum(self._expected_counts.get_table_counters(TRANSITION_COUNTS).values())
        if (
            not self.is_warm(self._stored_event_count)
            or await self.environment.count_written_offsets() >= transition_count
        ):
            self._stored_event_count = count_stored_events(self.environment, self._shard_count)
        return self._stored_event_count

    def is_warm(self, event_count):
        return event_count == self.backlog.warm_up_event_count

    def is_finished(self, event_count):
        # Require the complete result in Cassandra, so that deferred work is timed too.
        return (
            event_count == self.backlog.event_count
            and read_transition_counters(self.store)
            == self._expected_counts.get_table_counters(TRANSITION_COUNTS)
            and PipelineCounts.from_store(self.store) == self._expected_counts
        )

    async def read_result(self):
        transitions = await self.environment.count_net_transitions()
        return self._expected_counts.job_result._replace(transitions=transitions)

    @property
    def expected_result(self):
        return super().expected_result or self._expected_counts.job_result

    def close(self):
        self.store.close()


class TwoWorkerFunnelstream(Funnelstream):
    label = "funnelstream, 2 workers"
    process_count = 2


class Peer(Program):
    """Another stream processor. Its progress includes uncommitted output, so long checkpoints do not penalize it."""

    # The number of consumers in its group. With one, or with no group, there is no rebalance to wait for.
    member_count = 1
    # The final records are delayed by timers, not by processing.
    _COMPLETION_SHARE = 0.98

    @property
    def group(self):
        return self.environment.broker.names.qualify_name("peer")

    def build_arguments(self, directory):
        return [self.environment.kafka, self.group, self.environment.source, self.environment.sink, directory]

    async def is_ready(self):
        return self.member_count == 1 or await self.environment.is_group_balanced(
            self.group, self.member_count
        )

    async def read_progress(self):
        return await self.environment.count_written_offsets() * self._events_per_transition

    def is_warm(self, event_count):
        transition_count = self.backlog.count_transitions(self.backlog.warm_up_event_count)
        return event_count >= self._COMPLETION_SHARE * transition_count * self._events_per_transition

    def is_finished(self, event_count):
        return event_count >= self._COMPLETION_SHARE * self.backlog.event_count

    async def has_committed(self):
        committed_count = await self.environment.count_committed_offsets()
        await asyncio.sleep(1)
        transition_count = self.backlog.count_transitions(self.backlog.event_count)
        return transition_count <= committed_count == await self.environment.count_written_offsets()

    async def read_result(self):
        ad_counts = (
            Counter(json.loads((directory / AD_COUNTS_FILE).read_text())) for directory in self.directories
        )
        return JobResult(await self.environment.count_net_transitions(), dict(sum(ad_counts, Counter())))

    @cached_property
    def _events_per_transition(self):
        return self.backlog.event_count / self.backlog.count_transitions(self.backlog.event_count)


class JvmPeer(Peer):
    main_class: str
    commit_ms: int
    # The garbage collector with the highest throughput.
    collector = "ParallelGC"
    java = "java"

    def build_command(self, directory):
        heap_mb = max(2_048, self.backlog.event_count // 2_500 if self.backlog else 0)
        options = [
            f"-Xms{heap_mb}m",
            f"-Xmx{heap_mb}m",
            f"-XX:+Use{self.collector}",
            f"-Djava.io.tmpdir={directory}",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        ]
        arguments = [*self.build_arguments(directory), str(self.commit_ms)]
        return [self.java, *options, "-cp", build_jvm_peer(self.main_class), self.main_class, *arguments]


def build_jvm_peer(main_class):
    """Compile `main_class` unless its build is up to date, and return its class path."""
    source_directory, output_directory = ROOT / "benchmarks" / "peers" / "java", _BUILD_DIRECTORY / main_class
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(source_directory.glob("*.*"))))
    marker_path = output_directory / source_hash.hexdigest()
    class_path = f"{output_directory}:{output_directory}/*"
    if not marker_path.exists():
        shutil.rmtree(output_directory, ignore_errors=True)
        copy_jars(source_directory / "pom.xml", output_directory, f"--activate-profiles={main_class}")
        options = [
            "--release",
            "17",
            "-cp",
            class_path,
            "-sourcepath",
            source_directory,
            "-d",
            output_directory,
        ]
        subprocess.run(["javac", *options, source_directory / f"{main_class}.java"], check=True)
        marker_path.touch()
    return class_path


class Flink(JvmPeer):
    label = "Flink 2.2.1"
    main_class = "FlinkApp"
    commit_ms = 10_000
    # The version that Flink's documentation recommends.
    java = find_java_17()


class KafkaStreams(JvmPeer):
    label = "Kafka Streams 4.4.0"
    main_class = "StreamsApp"
    commit_ms = 1_000
    member_count = 2


class PythonPeer(Peer):
    """Runs `benchmarks.peers.<module>` in a virtual environment that contains only `requirements`."""

    module: str
    requirements: tuple[str, ...]
    is_slow = True

    def build_command(self, directory):
        python = install_peer(self.module, self.requirements)
        return [python, "-m", f"benchmarks.peers.{self.module}", *self.build_arguments(directory)]


def install_peer(name, requirements):
    """Return the interpreter of the virtual environment `name`, recreating it if `requirements` has changed."""
    venv_directory = _BUILD_DIRECTORY / name
    python, marker_path = venv_directory / "bin" / "python", venv_directory / "installed"
    requirements_text = "\n".join(requirements)
    if not marker_path.exists() or marker_path.read_text() != requirements_text:
        venv.create(venv_directory, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        marker_path.write_text(requirements_text)
    return python


class Quix(PythonPeer):
    label = "Quix Streams 3.28, 1 process"
    module = "quix_app"
    requirements = ("quixstreams==3.28.1",)


class TwoProcessQuix(Quix):
    label = "Quix Streams 3.28, 2 processes"
    process_count = member_count = 2


class Pathway(PythonPeer):
    label = "Pathway 0.33, a simpler job"
    guarantee = "no recovery"
    module = "pathway_app"
    requirements = ("pathway==0.33.0", "opentelemetry-sdk<1.39")
    variables = MappingProxyType({"PATHWAY_THREADS": "2"})


class Faust(PythonPeer):
    label = "Faust 0.15 agent"
    guarantee = "at least once"
    module = "faust_app"
    # Faust uses orjson if it is installed, and requires cramjam to read lz4.
    requirements = ("faust-streaming==0.15.6", "aiokafka==0.15.0", "cramjam==2.15.1", "orjson==3.13.0")


PROGRAMS = {
    "funnelstream-2": TwoWorkerFunnelstream,
    "funnelstream": Funnelstream,
    "flink": Flink,
    "kafka-streams": KafkaStreams,
    "quix-2": TwoProcessQuix,
    "quix": Quix,
    "pathway": Pathway,
    "faust": Faust,
}
