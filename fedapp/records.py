"""Stored records. Each has a format version and, from version 2 on, a checksum of its fields."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from fedapp import files
from fedapp.errors import FedappError

Fields = dict[str, Any]


class DamagedError(FedappError):
    pass


def sealed(fields: Fields) -> Fields:
    """
    >>> list(sealed({"format": 2, "cycle": 7}))
    ['format', 'cycle', 'checksum']
    """
    return fields | {"checksum": _checksum(fields)}


def write(path: Path, record: object, *, private: bool = False) -> None:
    files.write(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n", private=private)


def read(
    path: Path, newest: int, remedy: str, kind: Any = Fields, syntax: Any = msgspec.json
) -> Any:
    """A record as `kind`, unless it is damaged or its format is later than `newest`."""
    try:
        fields = syntax.decode(path.read_bytes(), type=Fields)
        if fields["format"] > newest:
            raise FedappError(f"A newer fedapp wrote {path}. Upgrade to read it.")
        checksum = fields.pop("checksum", None)
        if checksum == _checksum(fields) or (checksum is None and fields["format"] == 1):
            return msgspec.convert(fields, kind)
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError):
        pass
    what = "" if kind is Fields else f", or no {kind.__name__.lower()}"
    raise DamagedError(f"{path} is damaged{what}. {remedy}")


def _checksum(fields: Fields) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()
