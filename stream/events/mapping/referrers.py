"""Classification of the hosts that refer visits.

The tables are fixed, rather than taken from a public suffix or referrer library, because the counts depend on them.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

_CACHE_SIZE = 1 << 14
# A generic or country-code suffix, such as `.com`, `.de` or `.co.uk`.
_SUFFIX = r"\.(?:com|(?:com?\.)?[a-z]{2})"
_SEARCH_ENGINE = (
    rf"(?:www\d?\.|m\.|cn\.|html\.|lite\.)?(?:google|bing|yandex|baidu|duckduckgo|qwant|startpage|kagi|sogou|ask){_SUFFIX}"
    rf"|(?:.+\.)?search\.(?:yahoo|brave|naver|seznam|aol){_SUFFIX}|(?:www\.)?(?:yahoo\.com|ecosia\.org|ya\.ru|so\.com)"
    r"|(?:m\.)?search\.daum\.net|com\.google\.android\.googlequicksearchbox"
)
_SOCIAL_NETWORK = (
    r"(?:.+\.)?(?:(?:facebook|fb|messenger|instagram|twitter|x|linkedin|reddit|youtube|tiktok|snapchat|tumblr|quora"
    r"|whatsapp|discord|vk|weibo|xing|threads|news\.ycombinator)\.com|t\.co|t\.me|fb\.me|lnkd\.in|youtu\.be|pin\.it"
    rf"|threads\.net|bsky\.app|mastodon\.social|telegram\.org|twitch\.tv|ok\.ru|line\.me|pinterest{_SUFFIX})"
    # The package names in `android-app://` referrers.
    r"|com\.(?:facebook|instagram|twitter|linkedin|reddit|pinterest|zhiliaoapp|google\.android\.youtube)(?:\..+)?"
    r"|org\.telegram\..+"
)
# A visitor returns from a payment or sign-in page in the middle of a visit.
_INTERMEDIARY = (
    r"(?:.+\.)?(?:(?:stripe|klarna|adyen|adyenpayments|braintreegateway|mollie|afterpay|affirm|sezzle|checkout|worldpay"
    r"|sofort|razorpay|paddle|chargebee|recurly|2checkout|squareup|alipay|paystack|trustly|venmo|gocardless|payu|sagepay"
    r"|cardinalcommerce|arcot|lemonsqueezy|fastspring|onfastspring|auth0|okta|(?:pay|payments|accounts)\.google"
    r"|(?:pay|checkout)\.shopify|appleid\.apple|login\.microsoftonline|login\.live)\.com"
    r"|shop\.app|square\.link|authorize\.net|ideal\.nl|przelewy24\.pl|redsys\.es|vipps\.no|clearpay\.co\.uk"
    rf"|(?:paypal|mercadopago|(?:pay|payments(?:-[a-z]+)?)\.amazon){_SUFFIX})"
)
# The label before a public suffix. Each customer of the hosting services in the list has a separate site.
_REGISTRABLE_DOMAIN = (
    r"[^.]+\.(?:(?:co|com|org|net|ac|edu|gov|gob|go|ne|or|ltd|plc)\.[a-z]{2}"
    r"|(?:myshopify|herokuapp|blogspot|wordpress|wixsite|squarespace|substack|firebaseapp|appspot|onrender)\.com"
    r"|(?:github|gitlab|webflow)\.io|(?:vercel|netlify|web)\.app|(?:pages|workers|fly)\.dev|azurewebsites\.net|[^.]+)$"
)


@lru_cache(_CACHE_SIZE)
def classify_host(host: str) -> str:
    """Return the channel of a visit from `host`, which must be normalized.

    >>> [classify_host(host) for host in ("www.google.co.uk", "l.facebook.com", "mail.google.com")]
    ['organic', 'social', 'referral']
    """
    if re.fullmatch(_SEARCH_ENGINE, host):
        return "organic"
    return "social" if re.fullmatch(_SOCIAL_NETWORK, host) else "referral"


@lru_cache(_CACHE_SIZE)
def select_external_host(referrer_host: bytes, page_host: bytes, site_hosts: Sequence[str]) -> bytes:
    """Return the normalized `referrer_host` if it is another site than `page_host` and `site_hosts`, or else `b""`.

    If both of those are empty, only a search engine or a social network is known to be another site.
    """
    referrer, page = _normalize_host(referrer_host), _normalize_host(page_host)
    is_internal = (
        "." not in referrer
        or re.fullmatch(_INTERMEDIARY, referrer)
        or _get_registrable_domain(referrer) == _get_registrable_domain(page)
        or any(f".{referrer}".endswith(f".{host}") for host in site_hosts)
        or not (page or site_hosts or classify_host(referrer) != "referral")
    )
    return b"" if is_internal else referrer.encode()


def _normalize_host(authority: bytes) -> str:
    """Return the host of `authority` in lower case, without credentials, port or `www.`."""
    host = authority.decode(errors="replace").rpartition("@")[2].partition(":")[0]
    # DNS limits a name to 253 characters, which also bounds the cost of the patterns.
    return host[-253:].lower().rstrip(".").removeprefix("www.")


def _get_registrable_domain(host: str) -> str:
    match = None if host[-1:].isdigit() else re.search(_REGISTRABLE_DOMAIN, host)
    return match[0] if match else host
