import sys

import pytest

from stream.cli import main


@pytest.fixture
def run_main(monkeypatch, capsys, tmp_path):
    """A function that runs the command line in this process, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["funnelstream", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_arguments
