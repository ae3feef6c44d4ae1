"""What a reader noticed and did not refuse. It is kept with a file's tokens, so that every launch reports it."""

import collections
import logging
from collections.abc import Sequence

_MOST_KINDS = 1000
_SEPARATOR = "\0"

log = logging.getLogger(__name__)


class Notes(collections.Counter[str]):
    """Each remark, and how often it applied."""

    def add(self, remark: str) -> None:
        self[remark if remark in self or len(self) < _MOST_KINDS else "there is more that is not used"] += 1

    def add_name(self, remark: str, name: str) -> None:
        """A remark about a column or a key. All the names that share one are reported in one line."""
        self.add(f"{remark}{_SEPARATOR}{name[:60]!r}")

    def report(self, path: str) -> None:
        names = collections.defaultdict(list)
        for note, count in self.items():
            remark, _, name = note.partition(_SEPARATOR)
            if name:
                names[remark].append(name)
            else:
                log.warning(f"{path}: {remark}" + (f" ({count:,} times)." if count > 1 else "."))
        for remark, listed in names.items():
            log.warning(f"{path}: {remark}: {', '.join(listed)}.")


def some_of(names: Sequence[str], most: int = 5) -> str:
    """The first few, and a count of the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
