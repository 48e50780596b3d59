"""The letter case of UUIDs. New ids are in lower case, but older histories and tombstones have them as sent."""

import numpy as np

from stream.columnar.jit import Bytes
from stream.columnar.string_array import StringArray

UUID_LENGTH = 36
# Per position in a UUID and byte value: whether the byte is valid there.
IS_UUID_BYTE = np.zeros((UUID_LENGTH, 256), np.bool_)
for _index, _character in enumerate("xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"):
    IS_UUID_BYTE[_index, list(b"-" if _character == "-" else b"0123456789abcdefABCDEF")] = True
_LOWERCASE_BYTES = np.frombuffer(bytes(range(256)).lower(), np.uint8)
_UPPERCASE_BYTES = np.frombuffer(bytes(range(256)).upper(), np.uint8)


def to_lowercase_uuids(ids: StringArray) -> StringArray:
    """Return the prefixed `ids` with each UUID in lower case, or `ids` itself if that changes none."""
    return _translate_uuids(ids, _LOWERCASE_BYTES)


def to_uppercase_uuids(ids: StringArray) -> StringArray:
    """Return the prefixed `ids` with each UUID in upper case, or `ids` itself if that changes none."""
    return _translate_uuids(ids, _UPPERCASE_BYTES)


def list_case_variants(person_ids: list[str]) -> list[str]:
    """Return the distinct prefixed `person_ids`, followed by each UUID in both letter cases.

    >>> list_case_variants(["uAda", "a6F9619FF-8B86-4011-B42D-00C04FC964FF"])
    ['uAda', 'a6F9619FF-8B86-4011-B42D-00C04FC964FF', 'a6f9619ff-8b86-4011-b42d-00c04fc964ff']
    """
    ids = StringArray.from_strings(person_ids)
    return list(
        dict.fromkeys(person_ids + to_lowercase_uuids(ids).to_list() + to_uppercase_uuids(ids).to_list())
    )


def _translate_uuids(ids: StringArray, table: Bytes) -> StringArray:
    """Return `ids` with the bytes of each UUID mapped by `table`. An unchanged id keeps its byte range."""
    candidates = np.flatnonzero(ids.lengths == 1 + UUID_LENGTH)
    matrix = ids.take(candidates).to_contiguous().data.reshape(-1, 1 + UUID_LENGTH)
    translated = table[matrix]
    translated[:, 0] = matrix[:, 0]
    changed = np.flatnonzero((translated != matrix).any(axis=1))
    changed = changed[IS_UUID_BYTE[np.arange(UUID_LENGTH), matrix[changed, 1:]].all(axis=1)]
    if not len(changed):
        return ids
    uuids = StringArray.from_lengths(translated[changed].ravel(), np.full(len(changed), 1 + UUID_LENGTH))
    indexes = np.arange(ids.size)
    indexes[candidates[changed]] = ids.size + np.arange(uuids.size)
    return StringArray.concat([ids, uuids]).take(indexes)
