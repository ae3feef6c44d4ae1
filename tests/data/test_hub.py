"""Hub data sets. The real `datasets` reads a local folder in the place of each repository."""

import json
import sys

import pytest

from diffusiongemma_jax import UsageError
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer

NAME = "hf://datasets/owner/sums"
CARD = """---
configs:
- {config_name: easy, data_files: [{split: train, path: easy_a.jsonl}, {split: test, path: easy_b.jsonl}]}
- {config_name: hard, data_files: [{split: test, path: hard_b.jsonl}]}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    import datasets

    for revision in ("main", "v2"):
        (tmp_path / revision).mkdir()
        (tmp_path / revision / "README.md").write_text(CARD)
        for name in ("easy_a", "easy_b", "hard_b"):
            rows = [{"question": f"{revision} {name} {number}", "answer": "x"} for number in range(3)]
            (tmp_path / revision / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "archives").mkdir()
    (tmp_path / "archives/train.tar").write_bytes(b"")
    load = datasets.load_dataset_builder

    def load_locally(name, config, revision):
        assert name == NAME
        return load(str(tmp_path / (revision or "main")), config, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset_builder", load_locally)


@pytest.mark.extended
def test_a_config_a_split_and_a_revision_choose_the_records_and_the_fingerprint(hub, tmp_path):
    def first(job, options):
        return Reader(job).all_records(NAME + options)[0].prompt

    def fingerprint(options):
        settings = DataSettings(path=NAME + options, cache=str(tmp_path / "tokens"))
        return DatasetBuilder(settings, ByteTokenizer(), ModelConfig(), 0, 0).build().fingerprint

    assert first("pairs", ",config=easy") == "main easy_a 0"
    assert first("eval", ",config=easy,split=test,revision=v2") == "v2 easy_b 0"
    assert first("sample", ",config=hard") == "main hard_b 0"
    assert fingerprint(",config=easy") == fingerprint(",config=easy,split=train")
    assert fingerprint(",config=easy") != fingerprint(",config=easy,revision=v2")
    for job, options, cause in [
        ("eval", ",config=easy", "Choose a split"),
        ("pairs", ",config=hard", "Choose a split"),
        ("pairs", ",config=easy,split=trian", "Did you mean 'train'"),
        ("pairs", "", "easy.*hard"),
        ("pairs", ",revision=archives", "stored as webdataset"),
    ]:
        with pytest.raises(UsageError, match=cause):
            first(job, options)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (NAME, r"diffusiongemma-jax\[datasets\]"),
        ("owner/sums", "Cannot read owner/sums"),
        ("hf://owner/sums", "The spelling is"),
        (f"{NAME},splt=test", "The spelling is"),
        (f"{NAME},split=a,split=b", "The spelling is"),
    ],
)
def test_only_the_exact_spelling_needs_the_library(monkeypatch, path, cause):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=cause):
        Reader("pairs").all_records(path)
