"""Run directories in Google Cloud Storage: what differs from a disk. Each function here takes a path of either kind.

A bucket's path is an `epath.Path`, as in Orbax. It lists, reads and writes like pathlib's.
"""

import atexit
import base64
import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from diffusiongemma_jax.core.errors import UsageError, brief

_SCHEME = "gs://"


def in_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether it is a gs:// path."""
    return os.fspath(path).startswith(_SCHEME)


def bucket_path(url: str | os.PathLike[str]) -> Path:
    """Refuses a bucket that is missing or closed to this user. None is ever created."""
    from etils import epath

    if importlib.util.find_spec("gcsfs") is None:
        raise UsageError(f"{url} is in Google Cloud Storage, which needs `pip install 'diffusiongemma-jax[gcs]'`.")
    bucket, _, folder = os.fspath(url).removeprefix(_SCHEME).partition("/")
    if not bucket or not folder.strip("/") or set(folder) & set("*?[#"):
        raise UsageError(f"{url} must be written as gs://BUCKET/FOLDER, with none of * ? [ # in it.")
    try:
        _client().call("GET", "b/{}/o", bucket, maxResults=1)
    except Exception as error:  # gcsfs has classes of its own, and passes on those of aiohttp and google.auth.
        why = "there is no such bucket" if isinstance(error, FileNotFoundError) else brief(error)
        raise UsageError(f"Cannot open {url}: {why}. Check its name, and your Google Cloud credentials.") from error
    return cast(Path, epath.Path(url))


def _client() -> Any:
    import fsspec

    # TensorStore and other hosts write there too, so a remembered listing would be wrong. Orbax's client obeys this.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return fsspec.filesystem("gcs")


def absolute(path: Path) -> Path:
    """With links resolved. A bucket's path is absolute already."""
    return path if in_bucket(path) else path.resolve()


def make_folder(folder: Path) -> None:
    """With its parents. A bucket has only names with slashes in them, and needs none."""
    if not in_bucket(folder):
        folder.mkdir(parents=True, exist_ok=True)


def remove_tree(folder: Path) -> None:
    """Deletes a folder, if it is there."""
    if folder.exists() and in_bucket(folder):
        _client().rm(str(folder), recursive=True)
    elif folder.exists():
        shutil.rmtree(folder)


def move_tree(folder: Path, to: Path) -> None:
    """Renames a folder. In a bucket, that copies each object."""
    if in_bucket(folder):
        copy_tree(folder, to)
        remove_tree(folder)
    else:
        make_folder(to.parent)
        folder.rename(to)


def link_or_copy(file: Path, to: Path) -> None:
    """For a file that is never changed. A hard link takes no room, and outlives the name that it was made from."""
    make_folder(to.parent)
    if not in_bucket(file) and not in_bucket(to):
        with contextlib.suppress(OSError):  # as between file systems
            os.link(file.resolve(), to)
            return
    if in_bucket(file):
        transfer = _client().cp_file if in_bucket(to) else _client().get_file  # The service makes the first.
    else:
        transfer = _client().put_file if in_bucket(to) else shutil.copyfile
    transfer(str(file), str(to))


def stored_crc(file: Path) -> tuple[int, int] | None:
    """The CRC-32C that the service keeps for an object, and its size."""
    about = _client().info(str(file))
    return (int.from_bytes(base64.b64decode(about["crc32c"])), int(about["size"])) if about.get("crc32c") else None


def file_sizes(folder: Path) -> dict[Path, int]:
    """Of every file at any depth."""
    if not in_bucket(folder):
        return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    found = _client().find(str(folder), detail=True).items()
    return {type(folder)(_SCHEME + name): int(about["size"]) for name, about in found if about["type"] == "file"}


def size_of(file: Path) -> int:
    """In bytes."""
    return int(_client().size(str(file))) if in_bucket(file) else file.stat().st_size


def read_spans(file: Path, offsets: Sequence[int], length: int) -> Iterator[bytes]:
    """`length` bytes from each offset."""
    if in_bucket(file):
        ends = [offset + length for offset in offsets]
        yield from _client().cat_ranges([str(file)] * len(offsets), list(offsets), ends, on_error="raise")
        return
    with file.open("rb") as stream:
        for offset in offsets:
            stream.seek(offset)
            yield stream.read(length)


def on_disk(folder: Path) -> Path:
    """For libraries that read only real files. A bucket's folder is copied, until this process ends."""
    if not in_bucket(folder):
        return folder
    copy = scratch_folder()
    copy_tree(folder, copy)
    return copy


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """For libraries that write only real files. It gives a place on a disk, which need not exist yet."""
    place = scratch_folder() / folder.name if in_bucket(folder) else folder
    yield place
    if in_bucket(folder):
        copy_tree(place, folder)


def copy_tree(folder: Path, to: Path) -> None:
    """Copies every file into a bucket, out of one, or within one."""
    for file in file_sizes(folder):
        link_or_copy(file, to / file.relative_to(folder).as_posix())


def scratch_folder() -> Path:
    """A new folder, which lasts until this process ends."""
    folder = tempfile.mkdtemp(prefix="diffusiongemma-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
