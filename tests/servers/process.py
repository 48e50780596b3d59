"""A server as a child process that can be stopped, killed and suspended."""

import random
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path

HOST = "127.0.0.1"
# A short run does not amortize the optimizing JIT compiler.
FAST_START_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")

_START_TIMEOUT_S = 240
_STOP_TIMEOUT_S = 60
# Below the ports of outgoing connections, one of which could take a server's port while it restarts.
_PORTS = range(20_000, 32_000)
_unused_ports = iter(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def find_free_port():
    for port in _unused_ports:
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
            return port
    raise RuntimeError(f"no port is free in {_PORTS}")


class JavaServer(ABC):
    """A server process whose address and data persist across a stop or a kill."""

    def __init__(self, directory):
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = find_free_port()
        self.address = f"{HOST}:{self.port}"
        self.log_path = self.directory / "server.log"
        self._process = self._reaper = None

    @abstractmethod
    def _prepare_command(self):
        """Write the configuration, and return the command that runs the server."""

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        self.launch()
        return self.wait_until_ready()

    def launch(self):
        """Start without waiting, so that several servers can start at once."""
        if self.is_running:
            return
        self.kill()
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self._prepare_command(), cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        # The pipe closes however this process ends, even by SIGKILL, which kills the server.
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read -r _; kill -9 {self._process.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def wait_until_ready(self):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.is_running and time.monotonic() < deadline:
            if self._is_ready():
                return self
            time.sleep(0.1)
        self.kill()
        log_tail = self.log_path.read_text(errors="replace")[-3_000:]
        raise RuntimeError(f"{type(self).__name__} did not start; {self.log_path} ends with:\n{log_tail}")

    def stop(self):
        """Shut down cleanly."""
        if self.is_running:
            self.resume()
            self._process.terminate()
            self._process.wait(_STOP_TIMEOUT_S)
        self.kill()

    def kill(self):
        for process in filter(None, (self._reaper, self._process)):
            process.kill()
            process.communicate()
        self._process = self._reaper = None

    def restart(self):
        """Stop cleanly if running, then start on the same data."""
        self.stop()
        return self.start()

    def suspend(self):
        """Connections stay open, and get no response until `resume`."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0
