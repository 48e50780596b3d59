"""A temporary certificate and credentials for a server with TLS and authentication."""

import secrets
import ssl
import subprocess
from pathlib import Path

from tests.servers.process import HOST


class Security:
    """A client trusts `ca_file`, and logs in with `username` and `password`, which may do anything.

    `plain_username`, with `plain_password`, has no rights until it is granted some.
    """

    username, plain_username = "analyst", "worker"

    def __init__(self, directory):
        directory = Path(directory).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        self.password, self.plain_password = secrets.token_hex(12), secrets.token_hex(12)
        self.keystore, self.keystore_password = directory / "server.p12", secrets.token_hex(12)
        self.ca_file = directory / "ca.pem"
        self._run_keytool("-genkeypair", "-keyalg", "EC", "-dname", f"CN={HOST}", "-ext", f"SAN=ip:{HOST}")
        self._run_keytool("-exportcert", "-rfc", "-file", self.ca_file)

    def create_ssl_context(self):
        return ssl.create_default_context(cafile=self.ca_file)

    def _run_keytool(self, *arguments):
        store = ["-keystore", self.keystore, "-storepass", self.keystore_password]
        subprocess.run(["keytool", *arguments, *store], check=True, capture_output=True)
