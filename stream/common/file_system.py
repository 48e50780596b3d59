"""Reads and atomic writes of files on the local disk or at any fsspec URL."""

import hashlib
import os
import posixpath
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from stream.common.redaction import redact_credentials
from stream.errors import FunnelstreamError, InputError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_HASH_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class FileLocation:
    """A local path or a URL. Locations compare equal if they resolve to the same file.

    I/O methods raise `InputError`, with credentials redacted.
    """

    url: str = field(repr=False)
    # The name as the user wrote it, without credentials.
    name: str = field(compare=False)

    @classmethod
    def resolve(cls, name: str, base_directory: str) -> Self:
        """Return the location of `name`, relative to `base_directory` unless it is absolute or a URL."""
        url = join_location(base_directory, name)
        return cls(url if "://" in url else os.path.realpath(url), redact_credentials(name, [name]))

    def exists(self) -> bool:
        with self._open_file_system("access") as (file_system, path):
            return bool(file_system.isfile(path))

    def read_bytes(self) -> bytes:
        with self._open_file_system("read") as (file_system, path):
            return bytes(file_system.cat_file(path))

    def compute_digest(self) -> str:
        """Return the SHA-256 of the file's content, in hexadecimal."""
        with self._open_file_system("read") as (file_system, path), file_system.open(path, "rb") as file:
            digest = hashlib.sha256()
            while block := file.read(_HASH_BLOCK_BYTES):
                digest.update(block)
            return digest.hexdigest()

    @contextmanager
    def _open_file_system(self, operation: str) -> Iterator[tuple[AbstractFileSystem, str]]:
        # Imported on first use, to keep it out of the startup time of commands that use no such file.
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        try:
            yield url_to_fs(self.url) if "://" in self.url else (LocalFileSystem(), self.url)
        except FunnelstreamError:
            raise
        # Each file system has its own exception types, and their messages may quote the URL.
        except Exception as error:
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            message = f"cannot {operation} {self.url}: {reason}"
            raise InputError(redact_credentials(message, [self.url])) from None


def join_location(base_directory: str, name: str) -> str:
    """Return `name` appended to `base_directory`, before any query string, unless `name` is absolute.

    >>> join_location("s3://bucket/data/?sig=1", "./a.csv"), join_location("s3://bucket", "/a.csv")
    ('s3://bucket/data/a.csv?sig=1', '/a.csv')
    """
    name = os.path.expanduser(name.removeprefix("file://"))
    if "://" in name or os.path.isabs(name):
        return name
    if "://" not in base_directory:
        return os.path.normpath(os.path.join(base_directory, name))
    base_url, separator, query = base_directory.partition("?")
    return f"{base_url.removesuffix('/')}/{posixpath.normpath(name)}{separator}{query}"


def write_file_atomically(file_system: AbstractFileSystem, path: str, content: bytes | memoryview) -> None:
    """Create or replace `path`, so that readers see all of `content` or none of it.

    A crash can leave a temporary file named `{path}.{hex}.tmp`. Errors of `file_system` propagate unchanged.
    """
    with _stage_file(file_system, path, content):
        pass


def write_files_atomically(contents: Mapping[FileLocation, bytes]) -> None:
    """Write each file atomically, and rename none into place until all have been written."""
    with ExitStack() as stack:
        for location, content in contents.items():
            file_system, path = stack.enter_context(location._open_file_system("write"))
            stack.enter_context(_stage_file(file_system, path, content))


@contextmanager
def _stage_file(file_system: AbstractFileSystem, path: str, content: bytes | memoryview) -> Iterator[None]:
    """Write `content` to a temporary file on entry. Rename it to `path` on exit, or delete it on error."""
    temporary_path = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        file_system.makedirs(posixpath.dirname(path), exist_ok=True)
        with file_system.open(temporary_path, "wb") as file:
            file.write(content)
            if "file" in file_system.protocol:
                # Without fsync, the renamed file could be empty after a power failure.
                file.flush()
                os.fsync(file.fileno())
        if file_system.isdir(path):
            raise IsADirectoryError("the path is a directory")
        yield
        file_system.mv(temporary_path, path)
    except BaseException:
        with suppress(Exception):
            file_system.rm_file(temporary_path)
        raise
