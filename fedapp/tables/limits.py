"""The sizes past which a table is refused."""

from fedapp.errors import FedappError

LIMITS = {
    "rows": 50_000_000,
    "columns": 20_000,
    "cells": 2_000_000_000,
    "classes": 1_000,
    "categories": 10_000,
    "inputs": 100_000,
}


def check_limit(what: str, count: int, where: str, remedy: str) -> None:
    if count > LIMITS[what]:
        raise FedappError(f"{where} has more than {LIMITS[what]:,} {what}, the limit. {remedy}")
