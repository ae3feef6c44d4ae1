"""Makes a checkout's `launch/` folder importable. In an installed copy, that folder is here and takes precedence."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent.parent / "launch")]
