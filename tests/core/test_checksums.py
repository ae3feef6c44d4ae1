"""Damage to anything that is stored is noticed and named, and an export can always be made again."""

import asyncio
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import filelock
import pytest
import tensorstore

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints import export, orbax_store, staging
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core import checksums, files
from tests.support import snapshot, tiny_train_flags
from tests.tiny_checkpoints import LLAMA_CONFIG, write_model

V1 = Path(__file__).parents[1] / "formats" / "v1"
ITEMS = ("weights", "averaged", "optimizer")


def flips(paths, count):
    """Changes one byte of each file in turn, `count` times, and gives the file while it is changed."""
    rng = random.Random(0)
    for path in sorted(filter(Path.is_file, paths)):
        whole = path.read_bytes()
        for _ in range(count):
            changed = bytearray(whole)
            changed[rng.randrange(len(whole))] ^= rng.randrange(1, 256)
            path.write_bytes(changed)
            yield path
        path.write_bytes(whole)


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def test_the_checksum_is_crc_32c(tmp_path):
    assert checksums.of_bytes(b"123456789") == "e3069283 9"  # the standard check value
    (tmp_path / "large").write_bytes(content := random.Random(0).randbytes(2_500_000))
    assert checksums.of_file(tmp_path / "large") == checksums.of_bytes(content)


def test_a_small_edit_of_a_large_file_is_noticed_though_its_digest_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "weights").write_bytes(bytes(10_500))
    before, digests = path.stat(), {files.file_digest(path)}
    with monkeypatch.context() as patch:
        patch.delattr(files.buckets, "read_spans")
        assert files.file_digest(path) in digests
    for place in (0, 4321, 10_499):
        last_change = path.stat().st_ctime_ns
        while path.stat().st_ctime_ns == last_change:  # until the file system's clock ticks
            path.write_bytes(bytes(place) + b"\1" + bytes(10_499 - place))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        digests.add(files.file_digest(path))
    assert len(digests) == 4


@pytest.mark.slow
def test_one_changed_byte_anywhere_in_a_checkpoint_is_named(run, monkeypatch):
    monkeypatch.setattr(checksums, "_LARGE_BYTES", 12_000)  # So that some files are checked while Orbax reads.
    folder, seen = run / "checkpoints" / "6", set()
    assert not orbax_store.find_damage(run, 6, ITEMS)
    for path in flips(folder.rglob("*"), 3):
        name = path.relative_to(folder).as_posix()
        seen.add(name.partition("/")[0])
        assert f"({name} " in orbax_store.find_damage(run, 6, ITEMS)
        if not name.startswith(("weights/", "optimizer/")):  # Sampling reads neither.
            with pytest.raises(dg.UsageError, match=f"damaged \\({name} .* fall back on step 3"):
                dg.load(f"{run}@best" if name.startswith("progress/") else run)
    assert seen == {*ITEMS, "progress", "_CHECKPOINT_METADATA", "commit_success.txt", "checksums.json"}
    for _ in flips([run / "config.json"], 100):
        with pytest.raises(dg.UsageError):
            open_source(run)


@pytest.mark.slow
def test_a_save_that_dies_before_its_checksums_leaves_no_checkpoint(cli, run, monkeypatch):
    def die(*arguments, **keywords):
        raise OSError("gone")

    shutil.rmtree(run / "checkpoints" / "6")
    monkeypatch.setattr(checksums, "seal", die)
    assert cli(*tiny_train_flags(run))[0] == 1
    assert orbax_store.saved_steps(run) == [3]


def test_reads_that_outlive_orbaxs_event_loop_print_nothing_and_other_faults_still_do(monkeypatch):
    def end_a_read_late():
        promise, future = tensorstore.Promise.new()

        async def begin():
            return future.__await__().__next__()

        (loop := asyncio.new_event_loop()).run_until_complete(begin())
        loop.close()
        promise.set_result(1)

    class Faulty:
        def __del__(self):
            raise RuntimeError("Event loop is closed")

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: reported.append(str(event.exc_value)))
    end_a_read_late()
    assert reported == ["Event loop is closed"]
    dg.load(V1)
    end_a_read_late()
    Faulty()
    assert len(reported) == 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model", LLAMA_CONFIG)


def test_a_changed_byte_of_an_exports_weights_is_named(model, tmp_path):
    dg.export(model, tmp_path)
    for path in flips([tmp_path / "model.safetensors", tmp_path / "weights.checksums.json"], 10):
        with pytest.raises(dg.UsageError, match=path.name):
            dg.load(tmp_path)
    (tmp_path / "weights.checksums.json").unlink()
    dg.load(tmp_path)


def test_an_export_that_is_killed_at_any_moment_can_be_made_again(model, tmp_path, monkeypatch):
    rename, moments = Path.rename, []

    def note_and_rename(path, to):
        moments.append(shutil.copytree(tmp_path / "whole", tmp_path / str(len(moments))))  # what a kill leaves
        return rename(path, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", note_and_rename)
        dg.export(model, tmp_path / "whole")
    assert len(moments) > 4 and len(list(moments[-1].iterdir())) > 2
    (moments[1] / "notes.txt").write_text("mine")
    before = snapshot(moments[1])
    for occupied in (moments[1], tmp_path / "whole"):
        with pytest.raises(dg.UsageError, match="not an empty folder"):
            dg.export(model, occupied)
    assert snapshot(moments[1]) == before
    with filelock.FileLock(moments[0] / staging._STAGING / ".lock"), pytest.raises(dg.UsageError, match="Another"):
        dg.export(model, moments[0])
    for moment in (moments[0], moments[3], moments[-1]):
        dg.export(model, moment)
        assert snapshot(moment) == snapshot(tmp_path / "whole")


def test_sigterm_or_a_full_disk_leaves_an_exports_folder_empty(cli, model, tmp_path, monkeypatch):
    flags, limits = ["export", f"--checkpoint={model}", f"--to={tmp_path}"], resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_json", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert cli(*flags)[0] == 130 and not list(tmp_path.iterdir())
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        code, _, err = cli(*flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and f"error: Cannot write to {tmp_path}: File too large" in err and not list(tmp_path.iterdir())


def test_the_cache_may_be_in_the_working_directory(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", ".")
    assert files.cache_folder("tokens").as_posix() == "diffusiongemma-jax/tokens"
