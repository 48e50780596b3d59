"""String arrays, their stable hash, and dictionary encoding."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.columnar import string_dictionary
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import NO_STRING_ID, StringDictionary


def test_stable_hash_matches_golden_values():
    strings = StringArray.from_strings(["", "a", "funnelstream", "é" * 20])
    assert strings.compute_hashes().tolist() == [
        -3315872660926475476,
        4644417185603328019,
        915902060927998588,
        -116190553100602727,
    ]
    assert strings.compute_hashes(key=7).tolist() == [
        -5377704786065549781,
        -6586044650331700552,
        6377025358628170036,
        -5123621378399139137,
    ]


@pytest.mark.skipif(sys.hash_info.algorithm != "siphash13", reason="this Python does not use SipHash-1-3")
def test_stable_hash_matches_cpython_siphash():
    program = "print([hash(bytes(range(255, 255 - size, -1))) for size in range(1, 70)])"
    stdout = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "0"}
    )
    strings = StringArray.from_bytes([bytes(range(255, 255 - size, -1)) for size in range(1, 70)])
    assert strings.compute_hashes().tolist() == json.loads(stdout)


@given(st.lists(st.text()), st.lists(st.text()))
def test_concat_and_take_preserve_strings(first, second):
    strings = StringArray.concat(
        [StringArray.from_strings(first), StringArray.from_series(pl.Series(second, dtype=pl.String))]
    )
    assert strings.to_list() == first + second
    assert strings.take(np.arange(strings.size)[::-2]).to_contiguous().to_list() == (first + second)[::-2]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_dictionary_assigns_ids_in_insertion_order(tmp_path, is_on_disk):
    rng = np.random.default_rng(1)
    dictionary, expected_ids = StringDictionary(tmp_path if is_on_disk else None), {}
    for size in (0, 3, 5_000, 20_000):
        strings = [str(number) * (number % 4) for number in rng.integers(0, 15_000, size)]
        expected = [expected_ids.setdefault(string, len(expected_ids)) for string in strings]
        assert dictionary.intern_strings(StringArray.from_strings(strings)).tolist() == expected
    assert dictionary.strings.to_list() == list(expected_ids)
    assert dictionary.find_ids(StringArray.from_strings(["", "absent"])).tolist() == [
        expected_ids[""],
        NO_STRING_ID,
    ]


@pytest.mark.parametrize(
    ("string", "colliding_string"),
    [
        pytest.param("ab", "ba", id="different partial word"),
        pytest.param("ab", "ab\0", id="different length"),
        pytest.param("01234567-suffix", "76543210-suffix", id="different first word"),
        pytest.param("01234567-a", "01234567-b", id="different last byte"),
    ],
)
def test_dictionary_distinguishes_strings_with_equal_hashes(monkeypatch, string, colliding_string):
    monkeypatch.setattr(
        string_dictionary, "_compute_hashes", lambda strings: np.zeros(strings.size, np.int64)
    )
    dictionary, pair = StringDictionary(), StringArray.from_strings([colliding_string, string])
    dictionary.intern_strings(StringArray.from_strings([string]))
    assert dictionary.find_ids(pair).tolist() == [NO_STRING_ID, 0]
    assert dictionary.intern_strings(pair).tolist() == [1, 0]
    assert dictionary.find_ids(pair).tolist() == [1, 0]
