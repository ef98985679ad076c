"""Columns that are no quantities: codes, lists of options, identifiers and free text.

The values of the last two must never be listed.
"""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.tables.reading.text import matches, share
from fedapp.tables.reasons import Reason
from fedapp.tables.spellings import FEW, SEPARATORS, options_in, value_key

MANY, HEAD = 100, 10_000  # distinct values; and the rows that show how a column is written
FEWEST_PAIRS = 6  # of options, as four of them give
_NUMBER = "id|no|nr|nbr|num|number|nummer|key|code|#"
_PERSON = "patient(en)?|pat|pt|customer|client|member|person|subject|subj|participant|user|employee"
# These patterns are for a header's words, in lower case with one space between them.
_PERSONS_NUMBER = re.compile(
    rf"(.+ )?(({_PERSON}) ?({_NUMBER})|mrn|ssn|u?subjid|(nhs|medical record) ({_NUMBER}))"
    rf"|patient|customer|person|subject|participant|pid|id|e ?mail( address)?"
)
_PERSONS_NAME = re.compile(rf"((first|last|full|family|given|sur|{_PERSON}) ?)?name|phone|address")
_ROWS_NUMBER = re.compile(
    rf"index|unnamed 0|uuid|(record|case|row|encounter|visit) ?({_NUMBER})|fall ?(id|nr|nummer)"
)
_CONTACT = re.compile(r"(.+ )?(name|surname|e ?mail|phone|address)( (\d|number|no))?")
_KEY = re.compile(r"(.+ )(id|uuid)")
_CODE = re.compile(r"icd.*|(.+ )?(?<!of )(code|drg|cpt|zip|zipcode|postcode|plz)")
_PADDED = r"^0\d+(\.\d*)?$"
LETTERED_CODE = r"^[A-Z]\d[\dA-Z.]*$"  # V45.1


def words(header: str) -> str:
    """
    >>> words("PatientID"), words("patient_nbr."), words("Pat. #")
    ('patient id', 'patient nbr', 'pat #')
    """
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"([a-z])([A-Z])", r"\1 \2", header).lower()))


def numbers_persons(header: str) -> bool:
    return bool(_PERSONS_NUMBER.fullmatch(words(header)))


def are_codes(header: str, column: pa.ChunkedArray) -> bool:
    """By the header, or by a leading zero that does more than fill a small number up.

    >>> [are_codes("x", pa.chunked_array([c])) for c in (["0389", "389"], ["02139"], ["08", "12"])]
    [True, True, False]
    """
    name = words(header)
    if _CODE.fullmatch(name) or _KEY.fullmatch(name):
        return True
    if not pa.types.is_string(column.type):
        return False
    head = pc.utf8_trim_whitespace(column.slice(0, HEAD))
    if not pc.any(matches(head.filter(pc.starts_with(head, "0")), _PADDED)).as_py():
        return False
    numbers = head.filter(matches(head, r"^\d+(\.\d*)?$"))
    lengths = pc.utf8_length(numbers).unique().to_pylist()
    return len(lengths) > 1 or (lengths[0] > 3 and not pc.any(matches(numbers, r"\.")).as_py())


def are_lists(distinct: pa.ChunkedArray) -> bool:
    """Options turn up in many mixtures and at any place, unlike the parts of "Linz, Austria"."""
    head = distinct.slice(0, HEAD)
    if not pc.any(matches(head, SEPARATORS)).as_py():
        return False
    cells = [[value_key(option) for option in options_in(cell)] for cell in head.to_pylist()]
    counts = Counter(option for cell in cells for option in cell)
    firsts = {cell[0] for cell in cells}
    laters = {option for cell in cells for option in cell[1:]}
    return len(counts) <= 0.8 * len(cells) and len(firsts & laters) >= len(counts) / 4


def are_numbered_options(distinct: pa.ChunkedArray, decimal: str) -> bool:
    """Such as "1,4". Unlike a decimal fraction, a later option is always higher.

    >>> ticked = ["1", "2", "1,2", "1,3", "1,4", "2,3", "2,4", "3,4"]
    >>> [are_numbered_options(pa.chunked_array([c]), "auto") for c in (ticked, [*ticked, "3,1"])]
    [True, False]
    """
    head = distinct.slice(0, HEAD)
    if share(matches(head, r"^[1-9]\d?(, ?[1-9]\d?)*$")) < 1 or not are_lists(head):
        return False
    cells = [[*map(int, cell.split(","))] for cell in head.to_pylist() if "," in cell]
    if decimal == "point" or max(map(len, cells)) > 2:
        return True
    return decimal == "auto" and len(cells) >= FEWEST_PAIRS and all(a < b for a, b in cells)


def why_text_is_no_category(header: str, text: pa.ChunkedArray) -> Reason | None:
    distinct = pc.utf8_lower(text.unique().drop_null()).unique()
    name = words(header)
    count = len(distinct)
    repeats = (len(text) - text.null_count) / len(distinct)
    if reason := _by_header(name, count):
        return reason
    if share(matches(distinct, r"^\S+@\S+\.\w+$")) > 0.5 or (
        count > FEW and _CONTACT.fullmatch(name)
    ):
        return "personal"
    if count <= FEW:
        return None
    if _KEY.fullmatch(name) and (count > MANY or repeats < 5):
        return "header"
    if pc.mean(pc.count_substring(distinct, " ")).as_py() > 7:
        return "sentences"
    return "varied" if repeats < (10 if count > MANY and not _CODE.fullmatch(name) else 2) else None


def why_numbers_identify(header: str, numbers: Array) -> Reason | None:
    first = numbers[0]
    last = numbers[-1]
    name = words(header)
    if (
        first in (0, 1)
        and last - first == len(numbers) - 1 >= FEW
        and (np.diff(numbers) == 1).all()
    ):
        return "counter"
    if not (_by_header(name, MANY) or first >= 1e8):
        return None
    distinct = pd.unique(numbers[~np.isnan(numbers)])
    if (distinct % 1).any():
        return None
    are_long = len(distinct) > 2 and distinct.min() >= 1e8 and not np.ptp(np.log10(distinct) // 1)
    return _by_header(name, len(distinct)) or ("long" if are_long else None)


def _by_header(name: str, distinct: int) -> Reason | None:
    """Even a few distinct values may be persons, as in a table of repeat visits.

    >>> _by_header("fallnummer", 50), _by_header("fall number", 50)
    ('header', None)
    """
    if _PERSONS_NUMBER.fullmatch(name) or _PERSONS_NAME.fullmatch(name):
        return "personal" if distinct > 2 else None
    return "header" if distinct > FEW and _ROWS_NUMBER.fullmatch(name) else None
