"""The `init` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from stream.cli.options import ENCODING_HELP
from stream.cli.output import print_warning
from stream.errors import SettingError


def run_init(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE", help="The files, directories or globs to sample.")
    ],
    output: Annotated[
        Path, typer.Option("--output", metavar="FILE", help="The file to write, or - for standard output.")
    ] = Path("funnelstream.yaml"),
    encoding: Annotated[str | None, typer.Option("--encoding", metavar="NAME", help=ENCODING_HELP)] = None,
) -> None:
    """Write a commented initial configuration for your files."""
    from stream.cli.config_generator import generate_config
    from stream.config.loader import load_settings

    encoding = load_settings(encoding=encoding).encoding
    if "-" in files:
        raise SettingError("init reads its files twice, so it cannot take standard input; save it to a file")
    if str(output) == "-":
        sys.stdout.write(generate_config(files, encoding=encoding))
        return
    if output.exists():
        raise SettingError(f"{output} exists already; name another file with --output")
    output.write_text(generate_config(files, print_warning, encoding), encoding="utf-8")
    report_arguments = shlex.join([*files, "--config", str(output)])
    print(f"wrote {output}; check it, then run: funnelstream report {report_arguments}")
