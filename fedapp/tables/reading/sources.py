"""Where a table's bytes are: in a file, a compressed file, or a ZIP archive."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from fedapp.errors import FedappError, listed, suggestion
from fedapp.tables.limits import check_expansion

UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED = {*UNPACKERS, ".zip"}
DOCUMENTS = {".txt", ".md", ".pdf", ".doc", ".docx", ".rtf", ".html", ".json", ".xml", ".log"}


@dataclass(frozen=True)
class Source:
    path: Path
    suffix: str  # of the table itself
    open: Callable[[], IO[bytes]]

    def whole(self) -> IO[bytes]:
        """For a library that jumps about in a file."""
        if self.path.suffix.lower() not in COMPRESSED:
            return self.open()
        content = io.BytesIO()
        with self.open() as file:
            while content.write(file.read(1 << 22)):
                check_expansion(self.path, content.tell())
        content.seek(0)
        return content


def stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSED else path.stem


def source_of(path: Path, sheet: str) -> Source:
    """`sheet` may name one of an archive's files."""
    if (suffix := path.suffix.lower()) in UNPACKERS:
        return Source(path, Path(path.stem).suffix.lower(), partial(UNPACKERS[suffix], path))
    if suffix != ".zip":
        return Source(path, suffix, lambda: path.open("rb"))
    with zipfile.ZipFile(path) as archive:
        member = _member(
            path, [own.filename for own in archive.infolist() if not own.is_dir()], sheet
        )
    return Source(
        path, PurePath(member).suffix.lower(), lambda: zipfile.Path(path, member).open("rb")
    )


def _member(path: Path, names: list[str], wanted: str) -> str:
    """The system's hidden files do not count, and nor does a read-me beside a table."""
    names = [name for name in names if not PurePath(name).name.startswith((".", "~$"))]
    tables = [name for name in names if PurePath(name).suffix.lower() not in DOCUMENTS] or names
    chosen = [name for name in names if wanted in (name, PurePath(name).name)] or tables
    if not chosen:
        raise FedappError(f"{path} has no file in it.")
    if len(chosen) > 1:
        hint = suggestion(wanted, chosen) if wanted else "Choose one with --sheet, or unpack it."
        raise FedappError(f"{path} holds the files {listed(chosen)}. {hint}")
    return chosen[0]
