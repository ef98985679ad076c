"""Which texts mean the same: as headers, as categories, or as a missing value."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence, Set
from decimal import Decimal
from functools import lru_cache

import numpy as np

FEW = 20  # so many distinct values may well be categories
MISSING = (
    "", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-", "--", ".",
    "\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!", "#null!", "#num!", "#ref!",
)  # fmt: skip
# These can be real categories, so they count as missing only among numbers, dates or yes and no.
MAYBE_MISSING = (
    "none", "nil", "missing", "unknown", "not available", "inf", "-inf",
    *(f".{letter}" for letter in string.ascii_lowercase),  # as Stata and SAS write them
)  # fmt: skip
SIGNS = ("-", "--")  # values beside "+", and otherwise missing
YES = ("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai")
NO = ("no", "n", "false", "f", "nein", "falsch", "non", "faux")
SEPARATORS = "[,;|]"  # between the options of a list in a cell

_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]0*)?|\d{0,40}\.\d{1,40})")
_CODE_ENDING_IN_ZERO = re.compile(r"\d+\.\d*[1-9]0+|\d{3,}\.00+")


@lru_cache(maxsize=1 << 15)
def key(text: str) -> str:
    """What two spellings of a header or category have in common.

    >>> key(" Blood  Group ") == key("BLOOD GROUP")
    True
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split())


@lru_cache(maxsize=1 << 15)
def value_key(text: str) -> str:
    """What two spellings of a value have in common.

    >>> [value_key(text) for text in ("1", "1.0", "1,0", "2.50", " Yes.", "10", "010")]
    ['1', '1', '1', '2.5', 'yes', '10', '010']
    """
    folded = key(text)
    if _PLAIN_NUMBER.fullmatch(folded) and not re.match(r"0\d|.*,000$", folded):
        digits = f"{Decimal(folded.replace(',', '.')):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return folded.rstrip(".") or folded


def category_key(text: str) -> str:
    """The same, except that a zero at the end of a code makes it another code.

    >>> [category_key(text) for text in ("1.00", "345.1", "345.10", "250.0", "250.00")]
    ['1', '345.1', '345.10', '250', '250.00']
    """
    return key(text) if _CODE_ENDING_IN_ZERO.fullmatch(key(text)) else value_key(text)


def is_yes_or_no(keys: Iterable[str]) -> bool:
    """Whether a column has both answers, and otherwise only missing values."""
    said = set(keys) - {"", *MISSING, *MAYBE_MISSING}
    return said <= {*YES, *NO} and not (said.isdisjoint(YES) or said.isdisjoint(NO))


def placeholders(keys: Set[str]) -> set[str]:
    """Those of a column's category keys that, by the company they keep, mean a missing value.

    >>> placeholders({"yes", "no", "none"}), placeholders({"mild", "none", "+", "-"})
    ({'none'}, set())
    """
    found = set() if "+" in keys else set(SIGNS) & keys
    return found | (set(MAYBE_MISSING) & keys - {"unknown"} if is_yes_or_no(keys) else set())


def positions_of(values: Sequence[str]) -> dict[str, int]:
    """By category key. Other spellings of yes, no and missing are filled in, unless the values
    tell them apart."""
    own = {category_key(value): index for index, value in enumerate(values)}
    others = dict.fromkeys(map(category_key, MISSING + MAYBE_MISSING), own.get("", -1))
    for answer in ((*YES, "1"), (*NO, "0")) if is_yes_or_no(own) else ():
        others |= dict.fromkeys(answer, next(own[word] for word in answer if word in own))
    return others | {value_key(value): index for index, value in enumerate(values)} | own


def position_of(text: str, positions: dict[str, int]) -> int:
    """
    >>> [position_of(text, positions_of(["no", "yes"])) for text in ("TRUE", "0", "perhaps")]
    [1, 0, -1]
    """
    return positions.get(category_key(text), positions.get(value_key(text), -1))


def options_in(cell: str) -> list[str]:
    """
    >>> options_in("gout; asthma,gout"), options_in("")
    (['gout', 'asthma'], [''])
    """
    options = filter(None, map(str.strip, re.split(SEPARATORS, cell)))
    return list(dict.fromkeys(options)) or [""]


def number_text(value: float, is_date: bool = False, digits: int = 6) -> str:
    """
    >>> number_text(1234567.8, digits=3), number_text(0.25), number_text(365.0, is_date=True)
    ('1,234,568', '0.25', '1971-01-01')
    """
    if is_date:
        return str(min(np.datetime64(round(value), "D"), np.datetime64("9999-12-31")))
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.{digits}g}"


def value_text(value: str) -> str:
    """A category's value in a table for people, where sites may have spelt 1 as 1.0.

    >>> value_text("3.0"), value_text("345.10")
    ('3', '345.10')
    """
    return re.sub(r"^(-?\d{1,2})\.0$", r"\1", value)
