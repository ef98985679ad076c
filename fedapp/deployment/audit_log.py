"""A site's `audit.jsonl`: one line for each reply, written before the reply leaves."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from flwr.app import Message

from fedapp import files
from fedapp.federation.protocol import Share


def log_reply(
    path: Path, message: Message, reply: Message, records: Sequence[object], is_masked: bool
) -> None:
    entry: dict[str, Any] = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(message.metadata.run_id),
        "call": message.metadata.message_type,
        "error": reply.error.reason if reply.has_error() else None,
        "secure-aggregation": is_masked and reply.has_content(),
        "records": [],
        "weights": [],
        "envelope": {},
    }
    if reply.has_content():
        content = reply.content
        entry["records"] = [{type(record).__name__: _record(record)} for record in records]
        for arrays in content.array_records.values():
            entry["weights"] += [_value(array.data) for array in arrays.values()]
        # Taken from the message itself, so that nothing can leave without being here.
        for kind in (content.config_records, content.metric_records):
            for name, record in kind.items():
                entry["envelope"][name] = {key: _value(value) for key, value in record.items()}
    plain = msgspec.to_builtins(entry, enc_hook=np.ndarray.tolist)
    files.append_line(path, json.dumps(plain, ensure_ascii=False).encode())


def _record(record: object) -> object:
    if isinstance(record, Share):  # thousands of numbers that the masks make meaningless
        return msgspec.structs.asdict(record) | {"numbers": _value(record.numbers.tobytes())}
    return record


def _value(value: object) -> object:
    if isinstance(value, bytes):
        return {"bytes": len(value), "sha256": hashlib.sha256(value).hexdigest()}
    return value
