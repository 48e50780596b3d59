import polars as pl
import pytest

from stream.common.spreadsheet import escape_formulas, unescape_formulas

FORMULAS = [
    "=1+1",
    "+1",
    "-1",
    "@cmd",
    "  =1",
    "\tx",
    "\rx",
    "\nx",
    "\uff1d1",
    "\uff0b1",
    "\uff0d1",
    " \uff20cmd",
]
PLAIN_VALUES = ["", "007", "a=b", " a", "'quoted"]


def evaluate_expression(expression, values):
    return pl.DataFrame({"text": values}).select(expression)["text"].to_list()


@pytest.mark.parametrize("reversible", [False, True])
def test_only_formulas_are_escaped(reversible):
    expression = escape_formulas(pl.col("text"), reversible=reversible)
    assert evaluate_expression(expression, FORMULAS) == [f"'{formula}" for formula in FORMULAS]
    assert evaluate_expression(expression, PLAIN_VALUES) == PLAIN_VALUES


def test_reversible_escaping_round_trips():
    values = [*FORMULAS, *PLAIN_VALUES, "'=1", "'' -1", None]
    expression = unescape_formulas(escape_formulas(pl.col("text"), reversible=True))
    assert evaluate_expression(expression, values) == values
