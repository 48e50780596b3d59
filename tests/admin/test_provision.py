"""`funnelstream provision` on servers that require TLS and a password, and enforce permissions."""

import json
import shlex

from tests.servers import Cassandra, Kafka, Security
from tests.support.cluster import Cluster

WRONG_PASSWORD = "hunter2"


def build_login_settings(security, username, password):
    login = {"ca_file": security.ca_file, "username": username, "password": password}
    settings = {
        f"{server}_{name}": value for server in ("kafka", "cassandra") for name, value in login.items()
    }
    return settings | {"kafka_sasl": "plain"}


def test_provisioned_worker_needs_no_admin_permissions(java, namespace, tmp_path, traffic_file):
    security, other_security = Security(tmp_path / "security"), Security(tmp_path / "other-security")
    admin_login = build_login_settings(security, security.username, security.password)
    worker_login = build_login_settings(security, security.plain_username, security.plain_password)
    cassandra, outputs = Cassandra(tmp_path / "cassandra", security), []
    cassandra.launch()
    with (
        Kafka(tmp_path / "kafka", security) as kafka,
        cassandra,
        Cluster(kafka.address, cassandra.address, namespace, tmp_path, **admin_login) as cluster,
    ):

        def run_command(*arguments, expect_success=True, **temporary_settings):
            original_overrides = dict(cluster.overrides)
            cluster.configure(**temporary_settings)
            result = cluster.run_command(*arguments, expect_success=expect_success)
            cluster.overrides = original_overrides
            cluster.configure()
            outputs.append(result.stdout + result.stderr)
            return result

        for settings, expected_cause in [
            ({"kafka_password": WRONG_PASSWORD}, "Invalid username or password"),
            ({"cassandra_password": WRONG_PASSWORD}, "password are incorrect"),
            ({"kafka_ca_file": other_security.ca_file}, "certificate verify failed"),
            ({"cassandra_ca_file": other_security.ca_file}, "certificate verify failed"),
            ({"cassandra": cassandra.address.replace("127.0.0.1", "localhost")}, "not valid for 'localhost'"),
            ({"cassandra_tls_name": "db.example"}, "not valid for 'db.example'"),
        ]:
            server = next(iter(settings)).split("_")[0].title()
            (line,) = run_command("provision", expect_success=False, **settings).stderr.splitlines()
            assert line.startswith(f"error: cannot reach {server} at ")
            assert expected_cause in line

        run_command("provision")
        findings = run_command("check", expect_success=False, **worker_login).stdout
        assert "lacks Write on the transactional-id prefix" in findings
        assert "no SELECT permission" in findings
        grant_flags = ("--principal", f"User:{security.plain_username}", "--role", security.plain_username)
        run_command("provision", *grant_flags)
        commands = json.loads(run_command("provision", "--print", "--json", *grant_flags).stdout)
        assert not {"All", "Create", "Alter", "--cluster"} & set(shlex.split(" ".join(commands["acls"])))

        path = traffic_file(people=200)
        cluster.send_files(path)
        cluster.configure(**worker_login, snapshot_every=20)
        assert "has a worker's permissions" in run_command("check").stdout
        worker = cluster.start_worker()
        cluster.assert_matches_files(path)
        # `forget` needs permission to trim topics, and `audit` to describe the workers' group.
        run_command("forget", "nobody")
        run_command("audit")
        cluster.stop_process(worker)
        assert "WARNING" not in worker.log_path.read_text()
        outputs.append(worker.log_path.read_text())
    for secret in (security.password, security.plain_password, WRONG_PASSWORD):
        assert secret not in "".join(outputs)
