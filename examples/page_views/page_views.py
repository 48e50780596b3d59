"""Synthetic page views, in the format of a web server's export."""

import polars as pl

from stream.traffic import Traffic

PAGES = {"session": "/", "lead": "/signup", "opportunity": "/plans/team/checkout", "complete": "/welcome/"}


def make_page_views(people: int, seed: int) -> pl.DataFrame:
    traffic = Traffic(
        people=people, days=120, seed=seed, anonymous_share=0, clicking_share=0, duplicate_share=0
    )
    # A purchase has no state, so it maps to a page outside the funnel.
    page = pl.col("state").replace_strict(PAGES, default="/account/invoices", return_dtype=pl.String)
    return traffic.events().select(
        visitor="user_id",
        viewed_at="timestamp",
        url=pl.format("https://shop.example.com{}?lang=en", page),
        device="device",
    )
