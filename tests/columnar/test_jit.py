"""The disk cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

from stream.columnar.jit import COMPILING_MESSAGE, kernel

DEPENDENCY = """
from typing import NamedTuple
import numpy as np
from {jit} import subkernel

OFFSET = 1
TABLE = np.array([10, 20])

class Pair(NamedTuple):
    left: int
    right: int

@subkernel
def scale(value):
    return value * 100
"""

PROGRAM = """
import sys
import dependency
from dependency import TABLE, Pair, scale
from {jit} import kernel

@kernel
def compute(pair):
    return scale(pair.left) + TABLE[1] + dependency.OFFSET

print(compute(Pair(left=3, right=4)), "numba.np.arraymath" in sys.modules)
"""


def run_program(directory, dependency=DEPENDENCY):
    """Return the result of PROGRAM, whether it imported the compiler, and its stderr."""
    (directory / "dependency.py").write_text(dependency.format(jit=kernel.__module__))
    program = directory / "program.py"
    if not program.exists():
        program.write_text(PROGRAM.format(jit=kernel.__module__))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")}
    process = subprocess.run(
        [sys.executable, "-B", program], env=environment, capture_output=True, text=True, check=True
    )
    result, has_compiler = process.stdout.split()
    return int(result), has_compiler == "True", process.stderr


def test_only_the_first_run_compiles_and_reports_it(tmp_path):
    assert run_program(tmp_path) == (321, True, COMPILING_MESSAGE + "\n")
    assert run_program(tmp_path) == (321, False, "")


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("OFFSET = 1", "OFFSET = 2", 322),
        ("[10, 20]", "[10, 30]", 331),
        ("value * 100", "value * 200", 621),
        ("left: int\n    right: int", "right: int\n    left: int", 321),
    ],
    ids=["constant", "array", "subkernel", "field_order"],
)
def test_edit_in_another_module_invalidates_the_cache(tmp_path, old_text, new_text, expected):
    run_program(tmp_path)
    assert run_program(tmp_path, DEPENDENCY.replace(old_text, new_text))[:2] == (expected, True)
