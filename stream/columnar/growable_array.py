"""Arrays with amortized growth, backed by memory or by a memory-mapped scratch file."""

import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from stream.columnar.jit import Array

_INITIAL_BYTES = 1 << 14
# A smaller array does not justify a file descriptor.
_MIN_MAPPED_BYTES = 1 << 20


class GrowableArray:
    """A zero-filled array whose capacity grows on request.

    With `scratch_directory`, a large array is mapped from an unlinked file there. Resident memory then follows
    the working set, and a crash leaves no file behind.
    """

    def __init__(self, dtype: DTypeLike, scratch_directory: Path | None = None) -> None:
        self.array: Array = np.zeros(0, dtype)
        self._scratch_directory = scratch_directory
        self._file_descriptor: int | None = None

    def reserve(self, capacity: int) -> Array:
        """Return the array, grown to at least `capacity` items. Growth invalidates earlier references."""
        old_array = self.array
        if capacity <= len(old_array):
            return old_array
        was_mapped = self._file_descriptor is not None
        if self._scratch_directory is None or capacity * old_array.itemsize < _MIN_MAPPED_BYTES:
            capacity = max(capacity, 2 * len(old_array), _INITIAL_BYTES // old_array.itemsize)
            self.array = np.zeros(capacity, old_array.dtype)
        else:
            capacity = max(capacity, len(old_array) * 3 // 2)
            self.array = np.frombuffer(self._map_file(capacity * old_array.itemsize), old_array.dtype)
        if not was_mapped:
            self.array.view(np.uint8)[: old_array.nbytes] = old_array.view(np.uint8)
        return self.array

    def preallocate(self, capacity: int) -> None:
        """Reserve `capacity` if memory allows, to avoid later copies. Untouched pages cost only address space."""
        with suppress(MemoryError):
            self.reserve(capacity)

    def _map_file(self, byte_count: int) -> mmap.mmap:
        if self._file_descriptor is None:
            with tempfile.TemporaryFile(dir=self._scratch_directory) as file:
                self._file_descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file_descriptor)
        # Allocating the blocks here turns a full disk into an OSError instead of a SIGBUS in a kernel.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file_descriptor, 0, byte_count)
        else:
            os.ftruncate(self._file_descriptor, byte_count)
        return mmap.mmap(self._file_descriptor, byte_count)
