"""Kafka as one broker or as a cluster. As on most managed clusters, topics are not created automatically."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.servers.jars import fetch_jars
from tests.servers.process import FAST_START_OPTIONS, HOST, JavaServer, find_free_port

_CLUSTER_ID = "ZnVubmVsc3RyZWFtLWRldg"
_SCRAM_MECHANISMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")


class Kafka(JavaServer):
    """A broker that is its own controller. With `security` it takes only SASL (PLAIN or SCRAM) over TLS."""

    def __init__(
        self, directory, security=None, *, java_options=("-Xmx512m", *FAST_START_OPTIONS), node_id=1
    ):
        super().__init__(directory)
        self.security = security
        self.node_id = node_id
        self.quorum = [self]
        self.controller_address = f"{HOST}:{find_free_port()}"
        self._replication_address = f"{HOST}:{find_free_port()}"
        self._java_options = java_options

    def _prepare_command(self):
        config = self.directory / "server.properties"
        settings = self._build_settings() | (self._build_security_settings() if self.security else {})
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        java = ["java", *self._java_options, "-cp", fetch_jars("kafka") / "*"]
        java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
        if not (self.directory / "data" / "meta.properties").exists():
            options = ["--cluster-id", _CLUSTER_ID, "--config", config]
            for mechanism in _SCRAM_MECHANISMS if self.security else ():
                login = f"name={self.security.username},password={self.security.password}"
                options += ["--add-scram", f"{mechanism}=[{login}]"]
            command = [*java, "kafka.tools.StorageTool", "format", *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [*java, "kafka.Kafka", config]

    def _build_settings(self):
        replicas = len(self.quorum)
        majority = replicas // 2 + 1
        advertised = f"CLIENT://{self.address},REPLICATION://{self._replication_address}"
        client_protocol = "SASL_SSL" if self.security else "PLAINTEXT"
        return {
            "node.id": self.node_id,
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(f"{n.node_id}@{n.controller_address}" for n in self.quorum),
            "listeners": f"{advertised},CONTROLLER://{self.controller_address}",
            "advertised.listeners": advertised,
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "REPLICATION",
            "listener.security.protocol.map": (
                f"CLIENT:{client_protocol},REPLICATION:PLAINTEXT,CONTROLLER:PLAINTEXT"
            ),
            "log.dirs": self.directory / "data",
            "auto.create.topics.enable": "false",
            "default.replication.factor": replicas,
            "min.insync.replicas": majority,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": majority,
            # The rest only shortens waits and saves memory.
            "offsets.topic.num.partitions": 3,
            "transaction.state.log.num.partitions": 3,
            "group.initial.rebalance.delay.ms": 0,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 5_000,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
        }

    def _build_security_settings(self):
        modules = "org.apache.kafka.common.security"
        user = f'user_{self.security.username}="{self.security.password}"'
        user += f' user_{self.security.plain_username}="{self.security.plain_password}"'
        logins = {"PLAIN": f"{modules}.plain.PlainLoginModule required {user};"}
        logins |= dict.fromkeys(_SCRAM_MECHANISMS, f"{modules}.scram.ScramLoginModule required;")
        return {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            # The broker's own listeners have no login.
            "super.users": f"User:{self.security.username};User:ANONYMOUS",
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": self.security.keystore,
            "ssl.keystore.password": self.security.keystore_password,
            "sasl.enabled.mechanisms": ",".join(logins),
            **{
                f"listener.name.client.{name.lower()}.sasl.jaas.config": jaas for name, jaas in logins.items()
            },
        }


class KafkaCluster:
    """Three brokers that hold three copies by default. `cluster.brokers[node_id].kill()` takes one down."""

    def __init__(self, directory):
        self.brokers = {n: Kafka(Path(directory) / f"broker-{n}", node_id=n) for n in (1, 2, 3)}
        for broker in self.brokers.values():
            broker.quorum = list(self.brokers.values())
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start whichever brokers are down."""
        try:
            # None is ready until a majority runs.
            with ThreadPoolExecutor(len(self.brokers)) as pool:
                list(pool.map(Kafka.start, self.brokers.values()))
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        for broker in self.brokers.values():
            broker.kill()
