"""Parsing of amounts as people write them: with a currency, digit grouping, a decimal comma or an accounting sign."""

import re
from typing import Literal

import polars as pl

# The decimal mark of a column. None if it is unknown, and "mixed" if no single one can be assumed.
type ColumnDecimalMark = Literal[".", ",", "mixed"] | None

# Joins an amount to a mapping's factor, where the amount cannot be parsed before its column's decimal mark is known.
FACTOR_SEPARATOR = " \N{MULTIPLICATION SIGN} "

_CURRENCY_CODES = """
AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF CHF CLP
CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF
IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK
MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR
SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VES VND
VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG
"""
_SYMBOLS_BY_CURRENCY = {
    "USD": "$ US$ $US",
    "EUR": "€ EURO EUROS",
    "GBP": "£",
    "JPY": "¥ JP¥ 円",
    "CNY": "CN¥ 元 RMB",
    "INR": "₹",
    "KRW": "₩ 원",
    "BRL": "R$",
    "CAD": "C$ CA$ $CA",
    "AUD": "A$ AU$",
    "NZD": "NZ$",
    "HKD": "HK$",
    "SGD": "S$",
    "MXN": "MX$",
    "TWD": "NT$",
    "RUB": "₽ РУБ",
    "TRY": "₺ TL",
    "UAH": "₴ ГРН",
    "ILS": "₪",
    "VND": "₫",
    "THB": "฿",
    "PHP": "₱",
    "NGN": "₦",
    "PLN": "ZŁ",
    "CZK": "KČ",
    "HUF": "FT",
    "RON": "LEI",
    "IDR": "RP",
    "MYR": "RM",
    "ZAR": "R",
    "CHF": "SFR",
    "": "KR RS FR",  # Several currencies share each of these.
}
_CURRENCY_BY_SYMBOL = {code: code for code in _CURRENCY_CODES.split()} | {
    symbol: code for code, symbols in _SYMBOLS_BY_CURRENCY.items() for symbol in symbols.split()
}
# These are written with a decimal point, so `$1,299` is not ambiguous.
_DECIMAL_POINT_CURRENCIES = "USD GBP JPY CNY INR KRW AUD NZD HKD SGD MXN TWD ILS THB PHP NGN MYR"

_SYMBOL = r"[\p{L}\p{Sc}]+"
_AMOUNT = (
    rf"^(?<before>[-+( ]*)(?:(?<code>[A-Z]{{3}}) ?\p{{Sc}}|(?<prefix>\p{{L}}+\.|{_SYMBOL}))?(?<inner>[-+( ]*)"
    r"(?<number>\d(?:[\d.,' ]*\d)?|[.,]\d+)(?:[.,]--?)?"
    rf"(?<after>[-) ]*)(?:(?<suffix>{_SYMBOL})\.?(?: (?<suffix_code>[A-Z]{{3}}))?)?(?<end>[-) ]*)$"
)
# The one separator in `1,234` or `1.234` can be either a decimal mark or a group separator.
_AMBIGUOUS_NUMBER = r"^[1-9][0-9]{0,2}[.,][0-9]{3}$"


def _build_number_pattern(decimal_mark: str, group_separator: str) -> str:
    """Return the regular expression of a number. Groups have three digits, or two as in the Indian `1,23,456`."""
    separator = f"[{group_separator}' ]"
    grouped = (
        f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+{group_separator}[0-9]{{3}}"
    )
    return f"^(?:[0-9]*|{grouped})(?:{decimal_mark}[0-9]+)?$"


_POINT_NUMBER = _build_number_pattern(re.escape("."), ",")
_COMMA_NUMBER = _build_number_pattern(",", re.escape("."))


def classify_amounts(texts: pl.Series) -> pl.DataFrame:
    """Return for each of `texts` the decimal `mark` that it proves, or null, and whether it `is_ambiguous`."""
    number = pl.col("number")
    is_point, is_comma = number.str.contains(_POINT_NUMBER), number.str.contains(_COMMA_NUMBER)
    return (
        _split_amounts(texts.str.split_exact(FACTOR_SEPARATOR, 1).struct[0])
        .select(
            mark=pl.when(is_point & ~is_comma).then(pl.lit(".")).when(is_comma & ~is_point).then(pl.lit(",")),
            is_ambiguous=number.str.contains(_AMBIGUOUS_NUMBER).fill_null(False),
        )
        .collect()
    )


def parse_amounts(texts: pl.Series, decimal_mark: ColumnDecimalMark = None) -> pl.DataFrame:
    """Return for each of `texts` its plain `number` or null, its `currency` or null, and whether it `is_ambiguous`.

    `decimal_mark` decides only the amounts that are valid with either mark.

    >>> parse_amounts(pl.Series(["($1,299.00)", "1 299,5 €", "1,299"])).rows()
    [('-1299.00', 'USD', False), ('1299.5', 'EUR', False), (None, None, True)]
    """
    amount_texts, factor_texts = texts.str.splitn(FACTOR_SEPARATOR, 2).struct.unnest()
    amounts = _parse_single_amounts(amount_texts, decimal_mark)
    if factor_texts.null_count() == len(texts):
        return amounts
    factors = parse_amounts(factor_texts, decimal_mark)["number"]
    products = multiply_decimals(amounts["number"], factors)
    return amounts.with_columns(number=amounts["number"].zip_with(factor_texts.is_null(), products))


def multiply_decimals(left: pl.Series, right: pl.Series) -> pl.Series:
    """Return the products of two columns of plain numbers as text, to six decimals. An invalid one is null."""
    # Operands below 10**12 keep the product within the 38 digits of a decimal.
    left, right = (
        column.cast(pl.Decimal(24, 12), strict=False).cast(pl.Decimal(38, 12)) for column in (left, right)
    )
    return (left * right).cast(pl.Decimal(38, 6)).cast(pl.String).str.strip_suffix(".000000")


def _split_amounts(texts: pl.Series) -> pl.LazyFrame:
    """Return the columns `number`, `is_negative`, `has_symbol` and `currency`. An invalid `number` is null."""
    text = (
        pl.col("text")
        .str.normalize("NFKC")
        .str.to_uppercase()
        .str.strip_chars()
        .str.replace_all(r"\p{Cf}", "")
        .str.replace_all(r"[\p{Pd}\u2212]", "-")
        .str.replace_all("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        # Exports write `'-5` to prevent formula injection, and `="5"` to prevent conversion.
        .str.replace(r"""^'([-+].*)$|^="(.*)"$""", "${1}${2}")
        .str.replace(r"^([-+(]?(?:US|CA?|AU|NZ|HK|MX)) \$", "${1}$$")
        # A spreadsheet's accounting format writes zero as a dash.
        .str.replace(r"^(\p{Sc}) *-$|^- *(\p{Sc})$", "${1}${2}0")
    )
    symbols = pl.col("code", "suffix_code", "suffix", "prefix").str.strip_suffix(".")
    currencies = symbols.replace_strict(_CURRENCY_BY_SYMBOL, default=None, return_dtype=pl.String)
    sign = pl.concat_str("before", "inner", "after", "end").str.replace_all(" ", "")
    is_valid = pl.all_horizontal(symbols.is_null() | symbols.is_in(list(_CURRENCY_BY_SYMBOL)))
    return (
        pl.LazyFrame({"text": texts})
        .select(text.str.extract_groups(_AMOUNT).struct.unnest())
        .select(
            number=pl.when(is_valid & sign.is_in(["", "+", "-", "()", "(-)"])).then("number"),
            is_negative=~sign.is_in(["", "+"]),
            has_symbol=pl.any_horizontal(symbols.is_not_null()),
            currency=pl.coalesce(currencies).replace("", None),
        )
    )


def _parse_single_amounts(texts: pl.Series, decimal_mark: ColumnDecimalMark) -> pl.DataFrame:
    number = pl.col("number")
    is_point, is_comma = number.str.contains(_POINT_NUMBER), number.str.contains(_COMMA_NUMBER)
    has_comma = number.str.contains(",")
    is_point_currency = pl.col("currency").is_in(_DECIMAL_POINT_CURRENCIES.split()).fill_null(False)
    is_undecided = {
        ".": pl.lit(False),
        ",": is_point_currency & has_comma,
        "mixed": ~is_point_currency,
        None: ~is_point_currency & (pl.col("has_symbol") | has_comma),
    }[decimal_mark]
    is_ambiguous = number.str.contains(_AMBIGUOUS_NUMBER) & is_undecided
    digits = (
        pl.when(is_ambiguous)
        .then(None)
        .when(is_comma & (~is_point | pl.lit(decimal_mark == ",")))
        .then(number.str.replace_all(r"[.' ]", "").str.replace(",", "."))
        .when(is_point)
        .then(number.str.replace_all(r"[,' ]", ""))
    )
    return (
        _split_amounts(texts)
        .select(
            number=pl.when("is_negative").then("-" + digits).otherwise(digits),
            currency=pl.when(number.is_not_null()).then("currency"),
            is_ambiguous=is_ambiguous.fill_null(False),
        )
        .collect()
    )
