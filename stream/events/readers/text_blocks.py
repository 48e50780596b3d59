"""Reads a text file as UTF-8, in blocks of complete lines."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

from stream.columnar.swar import PADDING_BYTES
from stream.events.models import MAX_RECORD_BYTES

BLOCK_BYTES = 1 << 22


class TranscodingReader(io.RawIOBase):
    """Reads `prefix` and the rest of `file`, which are text in `encoding`, as UTF-8."""

    def __init__(self, prefix: bytes, file: IO[bytes], encoding: str) -> None:
        blocks = itertools.chain([prefix], iter(lambda: file.read(BLOCK_BYTES), b""))
        self._texts, self._pending = codecs.iterdecode(blocks, encoding), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(next(self._texts, "").encode())
        byte_count = min(len(buffer), len(self._pending))
        buffer[:byte_count], self._pending = self._pending[:byte_count], self._pending[byte_count:]
        return byte_count


def validate_utf8(blocks: Iterable[bytearray]) -> Iterator[bytearray]:
    """Yield the `blocks` of `read_blocks`. Raise `UnicodeDecodeError` at the first that is not UTF-8."""
    for block in blocks:
        if not block.isascii():
            try:
                block.decode()
            except UnicodeDecodeError as error:
                # `read_blocks` may have shortened the first line in the middle of a character.
                if error.start < MAX_RECORD_BYTES - 3 or block.find(b"\n", 0, error.start) >= 0:
                    raise
        yield block


def read_blocks(prefix: bytes, file: IO[bytes]) -> Iterator[bytearray]:
    """Yield `prefix` and the rest of `file` in blocks that end with a line terminator.

    A line longer than `MAX_RECORD_BYTES` is shortened, but stays long enough to be rejected.
    """
    block = bytearray(prefix)
    while True:
        remainder, block = block, bytearray(len(block) + BLOCK_BYTES + PADDING_BYTES)
        block[: len(remainder)] = remainder
        byte_count = file.readinto(memoryview(block)[len(remainder) : -PADDING_BYTES])  # type: ignore[attr-defined]
        # The bytearray retains its capacity, so a reader can append padding without a copy.
        del block[len(remainder) + byte_count :]
        if not byte_count:
            break
        # A CR in the last byte may be the first half of a CRLF.
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if end:
            partial_line = block[end:]
            del block[end:]
            yield block
            block = partial_line
        else:
            del block[MAX_RECORD_BYTES + 1 : -1]
    if block:
        yield block if block.endswith((b"\n", b"\r")) else block + b"\n"
