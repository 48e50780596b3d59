"""Protection of CSV exports against spreadsheet formula injection."""

import polars as pl

# The prefixes that make a spreadsheet evaluate a field, including the full-width forms of = + - and @.
# Keep this equivalent to the pattern in `web/static/csv.js`.
_FORMULA_PREFIX = r"(?:\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])"


def escape_formulas(strings: pl.Expr, *, reversible: bool = False) -> pl.Expr:
    """Return `strings` with an apostrophe before each value that a spreadsheet would evaluate.

    With `reversible`, a value that already looks escaped gets one too, so `unescape_formulas` restores every value.

    >>> pl.DataFrame({"id": [" =1", "'=1", "a=b"]}).select(escape_formulas(pl.col("id")))["id"].to_list()
    ["' =1", "'=1", 'a=b']
    """
    apostrophes = "'*" if reversible else ""
    return strings.str.replace(f"^({apostrophes}{_FORMULA_PREFIX})", "'$1")


def unescape_formulas(strings: pl.Expr) -> pl.Expr:
    """Return `strings` without the apostrophes that `escape_formulas` added."""
    return strings.str.replace(f"^'('*{_FORMULA_PREFIX})", "$1")
