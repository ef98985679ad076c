"""Writing that either happens whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedapp.errors import FedappError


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


def check_writable(path: Path) -> None:
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise FedappError(f"{path} cannot be written, as {nearest} is no writable folder.")


def _write_through(path: Path, content: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
