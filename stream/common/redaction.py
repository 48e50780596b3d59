"""Removal of URL credentials (user information and query strings) from messages and logs."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

_CREDENTIALS_PATTERN = re.compile(r"(?<=://)\S*@|\?\S*")
_URL_PATTERN = re.compile(r"://\S+")
_PASSWORD_PATTERN = re.compile(r"://[^:/]*:(.+)@")
_QUERY_PATTERN = re.compile(r"\?([^=]+=.+)")


def redact_credentials(text: str, urls: Iterable[str] = ()) -> str:
    """Return `text` without the credentials of any URL in it.

    The passwords and query strings of `urls` are also masked where they occur outside a URL.

    >>> redact_credentials("is ftp://ana:pw@host/a?sig=1 up? pw is wrong", ["ftp://ana:pw@host"])
    'is ftp://host/a up? *** is wrong'
    """
    for url in urls:
        for match in filter(None, (_PASSWORD_PATTERN.search(url), _QUERY_PATTERN.search(url))):
            text = text.replace(match[1], "***").replace(unquote(match[1]), "***")
    return _URL_PATTERN.sub(lambda match: _CREDENTIALS_PATTERN.sub("", match[0]), text)
