"""The failures that a user can remedy."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class FedappError(ValueError):
    """A failure whose message names the cause and the remedy, so it needs no traceback."""


class RefusalError(FedappError):
    """A site's objection to a run. It holds no cell value or path, so it may leave the site."""


class FedappWarning(UserWarning):
    """Rows were scored that do not look like the model's training rows."""


def listed(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message.

    >>> listed("abcd", most=2)
    'a, b and 2 more'
    """
    every = [str(name) for name in names]
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Point from a misspelt name to the one that was probably meant.

    >>> suggestion("fedavgg", ["fedavg", "sequential"])
    "Did you mean 'fedavg'?"
    """
    names = list(known)
    close = get_close_matches(wrong, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {listed(names, 20)}."


def printable(text: str) -> str:
    """Text from a file or a site, without the control codes that a terminal would obey.

    >>> printable("a\\x1b[2Jb")
    'a [2Jb'
    """
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)
