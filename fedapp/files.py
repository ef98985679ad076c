"""Writing that either happens whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock
import msgspec

from fedapp.errors import FedappError

Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    format: int


def _from_json(content: bytes, kind: type[Record]) -> Record:
    return msgspec.json.decode(content, type=kind)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a free name for a file or folder, which takes `path`'s place if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    scratch.mkdir(mode=0o700)
    draft, previous = scratch / path.name, scratch / f"{path.name}.previous"
    try:
        yield draft
        if draft.is_dir() and path.is_dir():
            path.rename(previous)
        draft.replace(path)
    finally:
        if previous.exists() and not path.exists():
            previous.rename(path)
        shutil.rmtree(scratch)


def write(path: Path, content: bytes | memoryview, *, private: bool = False) -> None:
    with draft_of(path) as draft:
        _write_through(draft, content)
        if private:
            draft.chmod(0o600)


def write_folder(path: Path, contents: Mapping[str, bytes]) -> None:
    with draft_of(path) as draft:
        draft.mkdir()
        for name, content in contents.items():
            _write_through(draft / name, content)


def write_record(path: Path, record: object, *, private: bool = False) -> None:
    write(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n", private=private)


def read_record(
    path: Path,
    kind: type[Record],
    newest: int,
    remedy: str,
    decode: Callable[..., Any] = _from_json,
) -> Record:
    """Read a stored record, unless its `format` is later than `newest`."""
    content = path.read_bytes()
    try:
        if decode(content, _Versioned).format > newest:
            raise FedappError(f"A newer fedapp wrote {path}. Upgrade to read it.")
        record: Record = decode(content, kind)
    except msgspec.DecodeError:
        raise FedappError(f"{path} is damaged, or no {kind.__name__.lower()}. {remedy}") from None
    return record


@contextmanager
def locked(path: Path, complaint: str, patience: float = 0) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    try:
        lock = filelock.FileLock(path).acquire(timeout=patience)
    except filelock.Timeout:
        raise FedappError(complaint) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file
                path.unlink()


def check_writable(path: Path) -> None:
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise FedappError(f"{path} cannot be written, as {nearest} is no writable folder.")


def _write_through(path: Path, content: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
