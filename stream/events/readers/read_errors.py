"""Converts the failures of file libraries to errors that name the file."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from stream.config.encoding import DEFAULT_ENCODING
from stream.errors import InputError


@contextmanager
def translate_read_errors(source_name: str, encoding: str = DEFAULT_ENCODING) -> Iterator[None]:
    """Raise an `InputError` that names `source_name` if reading it, or decoding it as `encoding`, fails."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(_describe_decoding_error(source_name, encoding, error)) from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise InputError(f"{source_name} is corrupt or truncated: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {source_name}: {error.strerror or error}") from None
    except BaseException as error:
        # Each Rust extension defines its own `PanicException`, which does not derive from `Exception`.
        if isinstance(error, pl.exceptions.PolarsError) or type(error).__name__ == "PanicException":
            reason = str(error).partition("\n")[0]
            raise InputError(f"cannot read {source_name}: {reason}") from None
        raise


def _describe_decoding_error(source_name: str, encoding: str, error: UnicodeError) -> str:
    """Return a message with the bytes that `error` is about, and the text that precedes them on their line."""
    detail = str(error)
    if isinstance(error, UnicodeDecodeError):
        preceding_bytes = error.object[max(error.start - 40, 0) : error.start].rpartition(b"\n")[2]
        preceding_text = preceding_bytes.decode(encoding, errors="replace")
        detail = f"byte 0x{error.object[error.start]:02x} after {preceding_text!r} is invalid"
    return (
        f"{source_name} is not {encoding.upper()} text ({detail}); "
        "name its encoding with --encoding, such as cp1252 or utf-16"
    )
