"""Writing that either happens whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fedapp.errors import FedappError

DRAFT = ".fedapp-draft-"


@contextmanager
def draft_of(path: Path, last: str = "") -> Iterator[Path]:
    """Yield a free name for a file or folder, which takes `path`'s place if the block succeeds.

    A folder that exists stays, since it may be a mount point or have rights of its own. The
    draft's files then move into it, and the one named `last` is there only when all are.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = (path if path.is_dir() else path.parent) / f"{DRAFT}{secrets.token_hex(4)}"
    scratch.mkdir(mode=0o700)
    draft = scratch / "draft"
    try:
        yield draft
        if draft.is_dir() and path.is_dir():
            (path / last).unlink(missing_ok=True)
            for part in sorted(draft.iterdir(), key=lambda part: part.name == last):
                part.replace(path / part.name)
        else:
            draft.replace(path)
    finally:
        shutil.rmtree(scratch)


def write(path: Path, content: bytes | memoryview, *, private: bool = False) -> None:
    with draft_of(path) as draft:
        _write_through(draft, content)
        if private:
            draft.chmod(0o600)


def write_folder(path: Path, contents: Mapping[str, bytes]) -> None:
    """The first of the files marks the folder as complete."""
    with draft_of(path, last=next(iter(contents))) as draft:
        draft.mkdir()
        for name, content in contents.items():
            _write_through(draft / name, content)


def append_line(path: Path, line: bytes) -> None:
    """Part of a line, as a full disk or a crash leaves it, is taken off again."""
    with path.open("a+b", buffering=0) as file:
        whole = file.seek(0, os.SEEK_END)
        file.seek(max(whole - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            whole = file.truncate(path.read_bytes().rfind(b"\n") + 1)
        try:
            rest = line + b"\n"
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except OSError as error:
            file.truncate(whole)
            raise OSError(error.errno, error.strerror, str(path)) from None


def names_in(folder: Path) -> set[str]:
    """What is in the way of writing a folder here. A new disk's `lost+found` is not."""
    if not folder.is_dir():
        return {folder.name} if folder.exists() else set()
    names = {path.name for path in folder.iterdir()} - {"lost+found"}
    return {name for name in names if not name.startswith(DRAFT)}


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


def check_writable(folder: Path) -> None:
    """The folder itself, or if it does not exist yet the nearest above it that does."""
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise FedappError(f"{folder} cannot be written, as {nearest} is no writable folder.")


def _write_through(path: Path, content: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
