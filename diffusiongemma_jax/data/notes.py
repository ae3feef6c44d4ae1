"""What a reader noticed and did not refuse. It is kept with a file's tokens, so that every launch reports it."""

import collections
import logging

_MOST_KINDS, _MOST_SHOWN = 100, 8

log = logging.getLogger(__name__)


class Notes(collections.Counter[str]):
    """Each remark, and how often it applied."""

    def add(self, remark: str) -> None:
        if remark in self or len(self) < _MOST_KINDS:
            self[remark] += 1

    def report(self, name: str) -> None:
        for remark, count in self.most_common(_MOST_SHOWN):
            log.warning(f"{name}: {remark}" + (f" ({count:,} times)." if count > 1 else "."))
