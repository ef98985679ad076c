"""The sizes past which a table is refused."""

from pathlib import Path

from fedapp.errors import FedappError

LIMITS = {
    "rows": 50_000_000,
    "columns": 20_000,
    "cells": 2_000_000_000,
    "classes": 1_000,
    "categories": 10_000,
    "inputs": 100_000,
    "bytes in a line": 50_000_000,
}
# Real tables shrink to about a tenth. A small file must not be able to fill the memory.
ALWAYS_UNPACKED, MOST_EXPANSION = 1_000_000_000, 100


def check_limit(what: str, count: int, where: str, remedy: str) -> None:
    if count > LIMITS[what]:
        raise FedappError(f"{where} has more than {LIMITS[what]:,} {what}, the limit. {remedy}")


def check_size(path: Path, rows: int, columns: int) -> None:
    for what, count in {"rows": rows, "columns": columns, "cells": rows * columns}.items():
        check_limit(what, count, str(path), "Use a sample of the rows, or fewer columns.")


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(ALWAYS_UNPACKED, MOST_EXPANSION * path.stat().st_size):
        raise FedappError(
            f"{path} unpacks to more than {MOST_EXPANSION} times its size, the limit. If it is a "
            "real table, save it as plain CSV."
        )
