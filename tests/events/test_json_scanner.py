import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stream.columnar.string_array import StringArray
from stream.events.error_codes import NESTED, TOO_DEEP
from stream.events.parsers.json_scanner import MAX_DEPTH, JsonScanner

KEYS = ("a", "é", "a_long_key_1", "a_long_key_2")
SCANNER = JsonScanner(KEYS)

texts = st.text(st.characters() | st.sampled_from('"\\\n\ud800\udc00😀'), max_size=12)
keys = st.sampled_from((*KEYS, "a_long_key_3")) | texts
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def mutated_records(draw):
    text = json.dumps(
        draw(st.dictionaries(keys, values, max_size=4)),
        ensure_ascii=draw(st.booleans()),
        indent=draw(st.sampled_from([None, 1])),
    )
    for _ in range(draw(st.integers(0, 2))):
        offset = draw(st.integers(0, len(text)))
        text = (
            text[:offset]
            + draw(st.text('{}[]",:\\-+.0e1u \0', max_size=2))
            + text[offset + draw(st.integers(0, 2)) :]
        )
    return text.encode(errors="replace")


def parse_object(record):
    try:
        value = json.loads(record.decode(), parse_int=str, parse_float=str, parse_constant=str)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(mutated_records(), max_size=4))
@example(
    [b"", b"{", b"{}", b"{}}", b"{} x", b"{,}", b'{"a":1,}', b'{"a":[1,]}', b'{"a":[}}', b'{"a"}', b"[{}]"]
)
@example(
    [
        b'{"a":%s}' % literal
        for literal in b"01 - -0 1. .5 1.e1 1e 1e+ 1e+-1 1E-2 -NaN -Infinity nul -true".split()
    ]
)
@example([b'{"a":"\\', b'{"a":"\\u12"}', b'{"a":"\\x"}', b'{"a":[],"a":1}', b'{"a":1,"\\u0061":null}'])
def test_scanner_agrees_with_python_json(batch):
    fields = SCANNER.scan_records(StringArray.from_bytes(batch))
    members = SCANNER.extract_members(StringArray.from_bytes(batch), excluded_names=["a"]).to_bytes()
    for index, expected in enumerate(map(parse_object, batch)):
        assert (fields.error_codes[index] == 0) == (expected is not None)
        if expected is None:
            continue
        assert parse_object(b"{%s}" % members[index][1:]) == {
            key: value for key, value in expected.items() if key != "a"
        }
        for column, key in enumerate(KEYS):
            value = expected.get(key)
            assert (fields.flags[index, column] == NESTED) == isinstance(value, list | dict)
            if not isinstance(value, list | dict):
                text = json.dumps(value) if isinstance(value, bool) else value or ""
                assert fields.get_field(index, column) == text.encode(errors="surrogatepass")


def test_nesting_is_rejected_only_beyond_max_depth():
    batch = [b'{"a":' + b"[" * depth + b"]" * depth + b"}" for depth in (MAX_DEPTH - 1, MAX_DEPTH)]
    assert SCANNER.scan_records(StringArray.from_bytes(batch)).error_codes.tolist() == [0, TOO_DEEP]
