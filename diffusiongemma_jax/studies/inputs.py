"""The files that a point's own components read. They are known only once it is measured, so are not in its id."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core import opened_files, registry
from diffusiongemma_jax.studies.folder import StudyFolder, digest

log = logging.getLogger(__name__)


class Inputs:
    """A file that the components have ever written, in any process of the study, is a log or a cache, and no input."""

    def __init__(self, components: Iterable[tuple[str, str]], folder: StudyFolder) -> None:
        self._components = list(components)
        self._folder = folder
        self._code = registry.source_fingerprints(self._components)

    def record(self) -> dict[str, Any]:
        """What to store with a measurement that this process has just made."""
        paths, namespaces = registry.reach(self._components)
        for namespace in namespaces:
            for name in filter(os.path.exists, opened_files.written_by(namespace)):
                self._folder.note_written(self._key(name))
        files: dict[str, str | None] = {}
        for namespace in namespaces:
            for name, stamp in opened_files.read_by(namespace).items():
                if not self._is_input(name):
                    continue
                if opened_files.stamp(name) in (stamp, None):  # It may have been a temporary file.
                    files.setdefault(name, opened_files.content(name))
                else:
                    files[name] = None
                    log.warning(
                        f"{name} changed after your code read it, so this score may be of its old content. "
                        "Load your code again, and the next sweep measures the point again."
                    )
        return {"files": files, "modules": paths} if files else {}

    def are_as(self, recorded: Mapping[str, Any]) -> bool:
        """Whether the components would read what they read for `recorded`."""
        files = {name: content for name, content in recorded.get("files", {}).items() if self._is_input(name)}
        # A copy of the code may read the copies beside it, and not the files that were recorded.
        if files and recorded["modules"] != registry.reach(self._components).paths:
            return False
        return all(opened_files.content(name) == content for name, content in files.items())

    def _is_input(self, name: str) -> bool:
        is_result = Path(name).resolve().is_relative_to(self._folder.path.resolve())  # A notebook may show those.
        return not is_result and not self._folder.was_written(self._key(name))

    def _key(self, name: str) -> str:
        return digest([self._code, os.path.realpath(name)])
