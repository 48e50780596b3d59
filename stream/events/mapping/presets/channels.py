"""Ad clicks and unpaid touches, from a page view's URL and referrer."""

from dataclasses import dataclass, field
from typing import Any

from stream.events.mapping.presets.common import CLICK, Settings, replace_present

# The ad network of each click id. `fbclid` is absent, because Facebook adds it to unpaid links too.
CLICK_ID_SOURCES = {
    "gclid": "google",
    "gbraid": "google",
    "wbraid": "google",
    "msclkid": "bing",
    "ttclid": "tiktok",
}
UTM_TAGS = ("source", "medium", "campaign", "content")


@dataclass(frozen=True)
class PageView:
    """Where a source has the values that determine the channel of a page view."""

    where: Settings
    url: Any
    referrer: Any
    site_hosts: tuple[str, ...]
    # A query string that is not part of `url`.
    query: Any = None
    # An object with the URL's parameters, read only if `url` is missing: libraries repeat them on later pages.
    parameters_path: str | None = None
    # By tag: the source's own values, which apply before and after those of the URL.
    tags: dict[str, list[Any]] = field(default_factory=dict)
    fallback_tags: dict[str, list[Any]] = field(default_factory=dict)
    # Values that give the ad network of a click id outside the URL.
    click_sources: list[Any] = field(default_factory=list)

    @property
    def click_source(self) -> Settings:
        """The ad network, if the page view has a click id."""
        sources = (replace_present(self._get_parameter(key), name) for key, name in CLICK_ID_SOURCES.items())
        return {"field": [*sources, *self.click_sources]}

    def build_click_fields(self) -> Settings:
        """Return the fields of an ad click. `ad` is missing if the page view has no tag and no click id."""
        source, medium, campaign, content = (
            [*self.tags.get(tag, []), self._get_parameter(f"utm_{tag}"), *self.fallback_tags.get(tag, [])]
            for tag in UTM_TAGS
        )
        source = [{"field": [*source, self.click_source], "convert": "lowercase"}]
        medium = [{"field": medium, "convert": "lowercase"}, replace_present(self.click_source, "cpc")]
        return CLICK | {
            "ad": content + campaign + source + medium,
            "campaign": campaign,
            "channel": medium + source,
            "source": source,
            "landing_page": {"field": self.url, "url_part": "path"},
        }

    def build_click_event(self) -> Settings:
        return {"where": self.where, "fields": self.build_click_fields(), "needs": "ad"}

    def select_external_host(self, referrer: Any) -> Settings:
        """Return the host of `referrer` on an untagged page view, unless that host is not another site."""
        return {"field": [self._get_external_host(referrer)], "without": self.build_click_fields()["ad"]}

    def build_touch_fields(self, *fallbacks: tuple[Settings, Settings]) -> Settings:
        """Return the fields that make a visit from another site a touch. `fallbacks` are (source, channel) pairs."""
        host = self.select_external_host(self.referrer)
        sources, channels = zip((host, {"field": [host], "convert": "channel"}), *fallbacks, strict=True)
        is_touch = replace_present(sources, "true")
        return {
            "is_touch": is_touch,
            # A tagged page view has it too, so that a later one with the same referrer is no touch.
            "referrer_host": self._get_external_host(self.referrer),
            "channel": channels,
            "source": sources,
            "landing_page": {"field": self.url, "requires": is_touch, "url_part": "path"},
        }

    def _get_external_host(self, referrer: Any) -> Settings:
        host = {"field": [referrer], "where": self.where, "url_part": "host"}
        return host | {"external_to": self.url, "site_hosts": self.site_hosts}

    def _get_parameter(self, name: str) -> Settings:
        # The query is located once for all parameters, and a batch without one skips them.
        queries = [{"field": text, "url_part": "query"} for text in (self.url, self.query) if text]
        parameter = {"field": queries, "url_part": f"?{name}"}
        if self.parameters_path is None:
            return parameter
        return {"field": [parameter, {"field": f"{self.parameters_path}.{name}", "without": self.url}]}
