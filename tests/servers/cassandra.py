"""One Cassandra node that syncs each write to disk before acknowledging it, so that a kill loses none."""

import yaml

from tests.servers.jars import fetch_jars, find_java_17
from tests.servers.process import FAST_START_OPTIONS, HOST, JavaServer, find_free_port

# The internals of Java 17 that Cassandra accesses by reflection.
_OPENED_PACKAGES = {
    "java.base": (
        "java.io java.lang java.lang.module java.lang.ref java.lang.reflect java.math java.nio java.util "
        "java.util.concurrent java.util.concurrent.atomic jdk.internal.loader jdk.internal.math "
        "jdk.internal.misc jdk.internal.module jdk.internal.ref jdk.internal.reflect jdk.internal.util.jar "
        "sun.nio.ch"
    ),
    "java.management.rmi": "com.sun.jmx.remote.internal.rmi",
    "java.rmi": "sun.rmi.registry sun.rmi.server",
    "java.sql": "java.sql",
    "jdk.management": "com.sun.management.internal",
}
_LOG_WARNINGS = """<configuration>
  <appender name="console" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%date %level %logger{0}: %message%n</pattern></encoder>
  </appender>
  <root level="WARN"><appender-ref ref="console"/></root>
</configuration>
"""


class Cassandra(JavaServer):
    """Its data centre is `datacenter1`. With `security` it asks for a password, over TLS only."""

    def __init__(self, directory, security=None, *, java_options=("-Xms1g", "-Xmx1g", *FAST_START_OPTIONS)):
        super().__init__(directory)
        self.security = security
        self._storage_port = find_free_port()
        self._java_options = java_options

    def _prepare_command(self):
        config, logging = self.directory / "cassandra.yaml", self.directory / "logback.xml"
        config.write_text(
            yaml.safe_dump(
                self._build_settings() | (self._build_security_settings() if self.security else {})
            )
        )
        logging.write_text(_LOG_WARNINGS)
        jars = fetch_jars("cassandra")
        properties = {
            "cassandra-foreground": "true",
            "cassandra.config": config.as_uri(),
            "cassandra.storagedir": self.directory / "data",
            "cassandra.skip_wait_for_gossip_to_settle": 0,
            "cassandra.superuser_setup_delay_ms": 0,
            "logback.configurationFile": logging,
            "io.netty.tryReflectionSetAccessible": "true",
            "jdk.attach.allowAttachSelf": "true",
        }
        return [
            find_java_17(),
            *self._java_options,
            f"-javaagent:{next(jars.glob('jamm-*.jar'))}",
            *(f"-D{name}={value}" for name, value in properties.items()),
            *(
                f"--add-opens={module}/{package}=ALL-UNNAMED"
                for module, packages in _OPENED_PACKAGES.items()
                for package in packages.split()
            ),
            f"--class-path={jars}/*",
            "org.apache.cassandra.service.CassandraDaemon",
        ]

    def _build_settings(self):
        seeds = {
            "class_name": "org.apache.cassandra.locator.SimpleSeedProvider",
            "parameters": [{"seeds": f"{HOST}:{self._storage_port}"}],
        }
        return {
            "listen_address": HOST,
            "rpc_address": HOST,
            "native_transport_port": self.port,
            "storage_port": self._storage_port,
            "seed_provider": [seeds],
            "partitioner": "Murmur3Partitioner",
            "endpoint_snitch": "SimpleSnitch",
            "num_tokens": 1,
            "commitlog_sync": "batch",
            "auto_snapshot": False,
            # Otherwise every table takes a megabyte of heap, and each test makes its own tables.
            "memtable_allocation_type": "unslabbed_heap_buffers",
        }

    def _build_security_settings(self):
        return {
            "authenticator": "PasswordAuthenticator",
            "authorizer": "CassandraAuthorizer",
            "permissions_validity": "0ms",
            "client_encryption_options": {
                "enabled": True,
                "optional": False,
                "store_type": "PKCS12",
                "keystore": str(self.security.keystore),
                "keystore_password": self.security.keystore_password,
            },
        }

    def _is_ready(self):
        return super()._is_ready() and (self.security is None or self._try_create_roles())

    def _try_create_roles(self):
        """Return False until the node has created its default superuser, which follows the opening of its port."""
        # A local import keeps the driver out of tests that need no server.
        from cassandra.auth import PlainTextAuthProvider
        from cassandra.cluster import Cluster, NoHostAvailable

        built_in = PlainTextAuthProvider("cassandra", "cassandra")
        tls = {"ssl_context": self.security.create_ssl_context(), "ssl_options": {"server_hostname": HOST}}
        with Cluster([HOST], self.port, auth_provider=built_in, **tls) as cluster:
            try:
                session = cluster.connect()
            except NoHostAvailable:
                return False
            create = "CREATE ROLE IF NOT EXISTS %s WITH PASSWORD = %s AND LOGIN = true AND SUPERUSER = %s"
            session.execute(create, (self.security.username, self.security.password, True))
            session.execute(create, (self.security.plain_username, self.security.plain_password, False))
        return True
