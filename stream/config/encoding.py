"""The `encoding` setting. It applies to text files only, so it is not one of the stored rules."""

import codecs
from typing import Annotated

from pydantic import AfterValidator

DEFAULT_ENCODING = "utf-8"


def _normalize_encoding(name: str) -> str:
    try:
        # Unlike `codecs.lookup`, this also rejects codecs that are not for text, such as base64.
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; use a name such as cp1252 or utf-16") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_normalize_encoding)]
