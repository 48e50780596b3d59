"""TLS client configuration for Kafka and Cassandra."""

import ssl
from pathlib import Path

from stream.errors import SettingError


def create_tls_context(
    is_enabled: bool, ca_file: Path | None, cert_file: Path | None, key_file: Path | None
) -> ssl.SSLContext | None:
    """Return a context that verifies the server's certificate and host name, or None if TLS is off.

    Setting `ca_file` or `cert_file` implies `is_enabled`. Raise `SettingError` if a file is not valid PEM.
    """
    if not (is_enabled or ca_file or cert_file):
        return None
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            context.load_cert_chain(cert_file, key_file)
    except ssl.SSLError as error:
        paths = " or ".join(str(path) for path in (ca_file, cert_file, key_file) if path)
        raise SettingError(f"{paths} is not a usable PEM certificate or key: {error.reason}") from None
    return context
