"""The `pages` setting: patterns from the paths and hash routes of URLs to states."""

from stream.config.mapping import Value
from stream.events.parsers.urls import normalize_route


def build_page_state(url: Value, pages: dict[str, str]) -> Value:
    """Return the state that `pages` gives `url`: by its hash route if that matches, or else by its path."""
    paths = {page.rstrip("/") or "/": state for page, state in pages.items() if "#" not in page}
    # In an application that is served at `/`, the route `/#/signup` is the page `/signup`.
    routes = {f"/#{path}": state for path, state in paths.items() if path.startswith("/")}
    routes |= {page: state for page, state in pages.items() if "#" in page}
    routes = {normalize_route(route.encode()).decode(): state for route, state in routes.items()}
    return Value(
        field=tuple(
            Value(field=(url,), url_part=url_part, patterns=_add_section_indexes(patterns))
            for url_part, patterns in (("route", routes), ("path", paths))
            if patterns
        )
    )


def _add_section_indexes(patterns: dict[str, str]) -> dict[str, str]:
    """Return `patterns` with `/section` for each `/section/*`, unless it already has that key in any case."""
    keys = set(map(str.lower, patterns))
    indexes = {pattern[:-2]: state for pattern, state in patterns.items() if pattern[1:].endswith("/*")}
    return {index: state for index, state in indexes.items() if index.lower() not in keys} | patterns
