"""Array types, and their form in messages and files. Nothing here is ever pickled."""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np

Array = np.ndarray[Any, Any]
Record = TypeVar("Record")
_NUMERIC = re.compile(r"[<|][biuf][1248]")


def _pack_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.dtype.str, value.shape, value.tobytes()


def _unpack_array(_: type, packed: Any) -> Array:
    dtype, shape, content = packed
    if not _NUMERIC.fullmatch(dtype):
        raise ValueError("not an array of numbers")
    return np.frombuffer(content, dtype).reshape(shape)


@cache
def _decoder(kind: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array)


pack = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


def unpack(content: Any, kind: type[Record]) -> Record:
    """Decode and validate a record; `msgspec.DecodeError` says what is wrong with it."""
    record: Record = _decoder(kind).decode(content)  # type: ignore[arg-type]
    return record


def to_json(record: object) -> bytes:
    compact = msgspec.json.encode(record, enc_hook=lambda array: array.tolist())
    return msgspec.json.format(compact, indent=1) + b"\n"


def significant(values: Array, digits: int = 4) -> Array:
    """
    >>> significant(np.array([-12.3456, 0.0])).tolist()
    [-12.35, 0.0]
    """
    rounded = [float(f"{value:.{digits}g}") for value in values.flat]
    return np.array(rounded).reshape(values.shape)
