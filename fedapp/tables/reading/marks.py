"""Whether 1,234 and 1.234 have a decimal mark or a thousands separator."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.tables.reading.numbers import NUMBER, to_numbers
from fedapp.tables.reading.text import ROW_BY_ROW, matches

HEAD = 1000


@dataclass
class DecimalMarks:
    """One file's columns share their mark, so those that show it settle it for the others."""

    setting: str
    delimiter: str
    is_private: bool
    seen: set[str] = field(default_factory=set)

    def are_plainly_points(self, plain_numbers: pa.ChunkedArray) -> bool:
        """Whether any points in this text can only be decimal ones."""
        head = plain_numbers.slice(0, HEAD)
        if not any(pc.any(pc.match_substring(part, ".")).as_py() for part in (head, plain_numbers)):
            return True
        is_in_doubt = self.is_private and self._stated(head) != "point"
        if is_in_doubt or pc.all(matches(head, NUMBER["comma"]), min_count=0).as_py():
            return False
        self.seen.add("point")
        return True

    def shown_by(self, where: str, mark: str, either_way: pa.ChunkedArray) -> None:
        """Some numbers of a column fit only this mark, and `either_way` are its others."""
        if self.is_private:
            self._require(where, either_way, mark)
        self.seen.add(mark)

    def settle(self, where: str, either_way: pa.ChunkedArray) -> Array:
        """Read numbers that both marks fit, once every other column has been seen."""
        is_shown = self.setting == "auto" and len(self.seen) == 1
        mark = next(iter(self.seen)) if is_shown else self._stated(either_way)
        if self.is_private or not mark:
            self._require(where, either_way, mark)
        return to_numbers(either_way, mark)

    def _stated(self, text: pa.ChunkedArray) -> str:
        """The mark by the setting and the delimiter alone, if they tell."""
        if self.setting != "auto":
            return self.setting
        has_comma = pc.any(pc.match_substring(text, ",")).as_py()
        return "" if has_comma or self.delimiter == ";" else "point"

    def _require(self, where: str, either_way: pa.ChunkedArray, mark: str) -> None:
        """Stop unless these numbers would get this mark by themselves."""
        examples = either_way.filter(matches(either_way, "[.,]"))
        if len(examples) and not (mark and mark == self._stated(examples)):
            raise FedappError(
                f"{where} has numbers such as {examples[0]}, whose mark could be a decimal or a "
                f"thousands separator. {ROW_BY_ROW * bool(mark)}Set --decimal to point or comma."
            )
