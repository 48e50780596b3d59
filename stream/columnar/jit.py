"""Numba compilation of kernels, and the disk cache of their machine code.

A kernel never allocates: the caller passes the output arrays. Numba can then omit reference counting, which
otherwise dominates the cost of calls between kernels.
"""

import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.runtime import rtsys
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

COMPILING_MESSAGE = "Compiling for this machine, which takes about 10 seconds. Later runs start at once."

_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` compiled for calls from Python. The machine code is cached on disk and releases the GIL."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def subkernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` compiled for inlining into kernels. Python cannot call the result."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A cache keyed by everything that is compiled into a kernel.

    Numba's key covers only the kernel's source file, so it misses a changed constant or subkernel in another module.
    """

    # A miss on the first kernel of a process implies a cold cache, which is reported once.
    _is_first_load = True

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base method initializes the whole compiler, which is a third of a short run.
        rtsys.initialize(context)
        self._select_file(signature)
        overload = None
        with self._guard_against_spurious_io_errors():
            overload = self._load_overload(signature, context)
        if _KernelCache._is_first_load and overload is None:
            logging.getLogger(__name__).warning(COMPILING_MESSAGE)
        _KernelCache._is_first_load = False
        return overload

    def save_overload(self, signature: Any, overload: Any) -> None:
        self._select_file(signature)
        super().save_overload(signature, overload)

    def _select_file(self, signature: Any) -> None:
        function = self._py_func
        environment = sys.implementation.cache_tag, numba.config.BOUNDSCHECK, _OPTIONS
        key = _hash_parts(_hash_function(function), [_describe_type(item) for item in signature], environment)
        self._cache_file = IndexDataCacheFile(self._cache_path, f"{function.__name__}-{key}", None)


def _hash_parts(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


@cache
def _hash_function(function: FunctionType) -> str:
    """Return a digest of the bytecode of `function` and, recursively, of each value that it refers to."""
    code_objects = list(_iterate_code(function.__code__))
    names = [name for code in code_objects for name in code.co_names]
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in values if isinstance(value, ModuleType)]
    values += [vars(module)[name] for module in modules for name in names if name in vars(module)]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    values += [constant for code in code_objects for constant in code.co_consts]
    values.append(function.__defaults__)
    bytecode = [code.co_code for code in code_objects]
    return _hash_parts(
        function.__module__, function.__qualname__, bytecode, names, *map(_describe_value, values)
    )


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _describe_value(value: Any) -> object:
    """Return a description of `value` whose `repr` is the same in every process."""
    match value:
        case Dispatcher():
            return _hash_function(value.py_func)
        case _Intrinsic():
            # Its code generator is ordinary Python, so the whole defining file counts.
            return value.__name__, _hash_file(value._defn.__code__.co_filename)
        case np.ndarray():
            return _hash_parts(value.dtype, value.shape, value.tobytes())
        case tuple():
            return getattr(value, "_fields", None), *map(_describe_value, value)
        case int() | float() | str() | bytes() | frozenset() | np.generic() | np.dtype():
            return value
    return getattr(value, "__name__", None), getattr(value, "_fields", None)


@cache
def _hash_file(path: str) -> str:
    return _hash_parts(Path(path).read_bytes())


def _describe_type(numba_type: Any) -> object:
    """Return the name of `numba_type`, with the class and field order of named tuples, which the name omits."""
    if isinstance(numba_type, numba.types.BaseTuple):
        layout = getattr(numba_type, "instance_class", tuple), getattr(numba_type, "fields", None)
        return layout, *map(_describe_type, numba_type.types)
    return numba_type.name
