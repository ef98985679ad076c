"""Recognising identifiers and free text, whose values must never be listed."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.tables.values import FEW, matches, share

_ID_HEADER = re.compile(
    r"(?i:(^|[^a-z])(id|uuid|mrn|ssn|name|surname|e-?mail|phone|address|unnamed)($|[^a-z]))"
    r"|[a-z](ID|Id|Name)$|(?i:^(index|(record|case|row).?(id|no|nr|number)\.?)$)"
)
# Under these headers even a few distinct values are persons, as in a table of repeat visits.
_PERSON_HEADER = re.compile(
    r"(?i)(((first|last|full|family|given|sur).?)?name|e-?mail|phone|ssn|mrn|address|id"
    r"|(patient|customer|person|subject|participant)[ _.-]?(id|no|nr|number|name)?)\.?"
)


def is_id_header(name: str, distinct: int) -> bool:
    """
    >>> is_id_header("Patient", 3), is_id_header("drug name", 3), is_id_header("drug name", 50)
    (True, False, True)
    """
    if _PERSON_HEADER.fullmatch(name):
        return distinct > 2
    return distinct > FEW and bool(_ID_HEADER.search(name))


def text_identifies(name: str, text: pa.ChunkedArray) -> bool:
    distinct = pc.utf8_lower(text.unique().drop_null()).unique()
    count, repeats = len(distinct), (len(text) - text.null_count) / len(distinct)
    words = pc.mean(pc.count_substring(distinct, " ")).as_py() + 1
    is_varied = count > FEW and (repeats < (10 if count > 100 else 2) or words > 8)
    are_addresses = share(matches(distinct, r"^\S+@\S+\.\w+$")) > 0.5
    return is_varied or are_addresses or is_id_header(name, count)


def numbers_identify(name: str, numbers: Array) -> bool:
    """Whole numbers that count the rows, have an id's header, or all have one great length."""
    first, last = numbers[0], numbers[-1]
    if (
        first in (0, 1)
        and last - first == len(numbers) - 1 >= FEW
        and (np.diff(numbers) == 1).all()
    ):
        return True
    if not (is_id_header(name, len(numbers)) or first >= 1e8):
        return False
    distinct = pd.unique(numbers[~np.isnan(numbers)])
    are_long = len(distinct) > 2 and distinct.min() >= 1e8 and not np.ptp(np.log10(distinct) // 1)
    return bool((are_long or is_id_header(name, len(distinct))) and not (distinct % 1).any())
