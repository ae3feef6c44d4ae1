"""Run directories at gs:// paths, with the real clients and a stand-in for the service."""

import json
import shutil
import sys
import time

import fsspec
import jax
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints import locks
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.files import run_path
from tests.bucket_server import BucketServer
from tests.support import assert_trees_close, metrics_of, snapshot, tiny_train_flags, tuning_flags


@pytest.fixture(scope="module", autouse=True)
def server():
    with BucketServer() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment().items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", json.loads(server.environment()["FSSPEC_GCS"]))  # read at import
        yield server
        server.shutdown()


@pytest.fixture
def hasty_leases(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0.5)


def copy_up(server, folder, to):
    for path, data in snapshot(folder).items():
        server.put(f"{to}/{path.as_posix()}", data)


def assert_same_run(server, folder, on_disk):
    assert metrics_of(run_path(f"gs://bucket/{folder}")) == metrics_of(on_disk)
    assert_trees_close(*(jax.device_get(dg.load(one).params) for one in (f"gs://bucket/{folder}", on_disk)), 0)


@pytest.mark.extended
def test_a_run_in_a_bucket_is_the_run_on_a_disk(cli, server, tiny_run, tmp_path):
    flags = tiny_train_flags("gs://bucket/a/run", {"train.checkpoint_every": 1, "train.keep_best": False})
    cli.json(*flags)
    assert_same_run(server, "a/run", tiny_run)
    names = server.files("a/run")
    assert {name.split("/")[1] for name in names if name.startswith("checkpoints/")} == {"5", "6"}
    assert any(name.startswith("tensorboard/") for name in names) and not {".lock", ".unfinished"} & set(names)
    assert "already finished" in cli(*flags, "--json")[2]
    cli.refuses(*flags, "--config.seed=1", saying="seed was 0 and is now 1")

    for name, data in names.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert open_source(f"{tmp_path}@5").fingerprint() == open_source("gs://bucket/a/run@5").fingerprint()


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["killed", "damaged"])
def test_a_run_in_a_bucket_recovers(cli, server, tiny_run, hasty_leases, fault):
    copy_up(server, tiny_run, fault)
    if fault == "killed":
        del server.objects["killed/checkpoints/6/commit_success.txt"]
        server.put("killed/.lock", b"held\n")
    else:
        server.put("damaged/checkpoints/6/optimizer/manifest.ocdbt", b"")
    last = server.files(f"{fault}/checkpoints/6")
    code, _, err = cli(*tiny_train_flags(f"gs://bucket/{fault}"), "--json")
    assert code == 0 and "steps after 3 were not saved" in err, err
    assert server.files(f"{fault}/damaged/6") == (last if fault == "damaged" else {})
    assert_same_run(server, fault, tiny_run)


def test_a_living_lease_keeps_others_out_and_one_that_was_taken_stops_its_holder(server, hasty_leases, monkeypatch):
    folder = run_path("gs://bucket/leased")
    with locks.hold(folder) as check_held:
        with monkeypatch.context() as patch, pytest.raises(dg.UsageError, match="Another process is working"):
            patch.setattr(locks, "EXPIRY_SECONDS", 600)
            locks.hold(folder).__enter__()
        check_held()
        server.put("leased/.lock", b"another's")
        time.sleep(locks.EXPIRY_SECONDS)
        with pytest.raises(OSError, match="has taken over"):
            check_held()
    assert server.files("leased") == {".lock": b"another's"}


def test_a_place_that_cannot_hold_a_run_is_refused(cli, server, tiny_run):
    server.put("theirs/notes.txt", b"keep")
    for workdir, message in {
        "gs://missing/run": "no such bucket",
        "gs://bucket": "gs://BUCKET/FOLDER",
        "gs://bucket/theirs": "is not empty",
        "s3://bucket/run": "is a URL",
    }.items():
        cli.refuses(*tiny_train_flags(workdir), saying=message)
    assert server.files("theirs") == {"notes.txt": b"keep"}
    cli.refuses("export", f"--checkpoint={tiny_run}", "--to=gs://bucket/export", saying="Use a path on a disk")
    cli.refuses("sample", "--checkpoint=gs://bucket/none", "--prompt=1", saying="There is no checkpoint")


@pytest.mark.extended
@pytest.mark.parametrize("from_bucket", [True, False])
def test_a_lora_run_in_a_bucket_outlives_its_base_and_notices_damage(cli, server, tiny_run, tmp_path, from_bucket):
    name = f"lora_{from_bucket}"
    copy_up(server, tiny_run, f"{name}/base")
    base = f"gs://bucket/{name}/base" if from_bucket else shutil.copytree(tiny_run, tmp_path / "base")
    run = f"gs://bucket/{name}/run"
    flags = [*tuning_flags(tmp_path / "run", base, {"lora.rank": 1, "train.steps": 1}), f"--workdir={run}"]
    cli.json(*flags)
    expected = jax.device_get(dg.load(run).params)
    buckets.remove_tree(run_path(base) / "checkpoints" / "6")
    assert "already finished" in cli(*flags, "--json")[2]
    assert_trees_close(jax.device_get(dg.load(run).params), expected, 0)
    key = max((key for key in server.objects if key.startswith(f"{name}/run/checkpoints/1/weights/")), key=len)
    data = server.objects[key][0]
    server.put(key, data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(dg.UsageError, match="does not match its checksum"):
        dg.load(run)


def test_a_folder_keeps_its_files_into_within_and_out_of_a_bucket(server):
    first, second = run_path("gs://bucket/trip/first"), run_path("gs://bucket/trip/second")
    with buckets.staged(first) as place:
        (place / "deep").mkdir(parents=True)
        (place / "a").write_bytes(b"1")
        (place / "deep/b").write_bytes(b"22")
    buckets.move_tree(first, second)
    assert server.files("trip") == {"second/a": b"1", "second/deep/b": b"22"}
    fetched = snapshot(buckets.on_disk(second))
    assert {path.as_posix(): data for path, data in fetched.items()} == {"a": b"1", "deep/b": b"22"}


def test_a_missing_client_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(dg.UsageError, match=r"diffusiongemma-jax\[gcs\]"):
        run_path("gs://bucket/run")
