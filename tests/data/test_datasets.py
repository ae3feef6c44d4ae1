import dataclasses
import functools
import itertools
import json
import os
import random

import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.config import apply_overrides, to_settings
from diffusiongemma_jax.core.settings import DataSettings, SourceSettings
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.encoding import Encoder
from diffusiongemma_jax.data.pipeline import batches
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.tasks import ExactMatch, Problem
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.training.experiment import build_experiment
from tests.tiny_checkpoints import write_tokenizer

BYTES = ByteTokenizer()
BOS, EOS, decode = BYTES.BOS, BYTES.EOS, BYTES.decode


def build(path="", tokenizer=BYTES, **settings):
    model = ModelConfig(vocab_size=300, canvas_length=4)
    settings = {"heldout_fraction": 0.0} | settings if path or "sources" in settings else settings
    return DatasetBuilder(DataSettings(path=str(path), **settings), tokenizer, model, 8, seed=0).build()


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def from_records(tmp_path, pairs, **settings):
    return build(write(tmp_path / "a.jsonl", ({"prompt": p, "response": r} for p, r in pairs)), **settings)


def examples(rows):
    return [Example(*(list(map(int, part)) for part in example[:2])) for row in rows for example in row]


def first(dataset, index=0):
    return examples([dataset.sources[0][index]])[0]


def flip(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= rng.randint(1, 255)
    path.write_bytes(content)


def first_letters(dataset, count, batch_size=6, seed=0, skip=0):
    stream = itertools.islice(batches(dataset, batch_size, seed, skip), count)
    return decode(np.concatenate([batch.canvases[:, 0, 0] for batch in stream]).tolist())


def test_long_and_empty_examples_are_handled_and_reported(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("diffusiongemma_jax.data.rows.log.warning", warnings.append)
    pairs = [("a", "1234567"), ("b", "12345678"), ("c", ""), ("long prompt", "1"), (" ", "1")]
    dataset = from_records(tmp_path, pairs, max_canvases=2, max_prompt_tokens=5)
    fits, cut, empty, _ = (example.reply for example in examples(dataset.sources[0]))
    assert (decode(fits[:-1]), fits[-1], decode(cut), empty) == ("1234567", EOS, "12345678", [EOS])
    assert first(dataset).prompt == dataset.tokenizer.prompt("a")
    assert [warning.split(": ")[1].split()[:5] for warning in warnings] == [
        [count, "of", "5", "examples", fate] for count, fate in (("1", "dropped,"), ("1", "cut"), ("2", "kept"))
    ]


def test_what_the_reader_noticed_is_reported_at_every_launch(cli, tmp_path, monkeypatch):
    write(tmp_path / "a.jsonl", [{"instruction": "Who?", "id": 1, "\x1b[2J": 2, "response": "Bob"}] * 2)
    (tmp_path / "c.csv").write_text("\n")
    shown = cli("data", "--config=sft", f"--config.data.path={tmp_path}", "--limit=1")[2]
    assert "are not read: '\\x1b[2j', 'id'" in shown
    warnings = []
    monkeypatch.setattr("diffusiongemma_jax.data.notes.log.warning", warnings.append)
    build(tmp_path), build(tmp_path)
    expected = ["nothing to read is skipped", "'id'"] * 2
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))
    with pytest.raises(dg.UsageError, match=r"c\.csv is empty"):
        build(f"{tmp_path}/*.csv")


@pytest.mark.parametrize("seed", range(12))
def test_packing_trains_on_every_token_of_every_document_once_after_its_own_text(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("diffusiongemma_jax.data.encoding._CHARACTERS_AT_ONCE", 16)
    monkeypatch.setattr("diffusiongemma_jax.data.token_cache._ENTRIES_AT_ONCE", 3)
    rng = random.Random(seed)
    texts = [first + "".join(rng.choices("abc de", k=rng.choice([0, 2, 3, 7, 60]))) for first in "ABCDEFGHIJKLMNOPQRST"]
    for shard in range(3):
        write(tmp_path / f"{shard}.jsonl", ({"text": text} for text in ["", *texts[7 * shard : 7 * shard + 7]]))
    dataset = build(tmp_path, text_canvases=3, text_prompt_tokens=6, heldout_fraction=rng.choice([0, 0.2]))
    rows, read = [*dataset.sources[0], *dataset.heldout], [[]]
    for prompt, reply, _ in examples(rows):
        context = prompt[1:]
        assert prompt[0] == BOS and len(prompt) <= 6 and bool(context) == bool(read[-1])
        assert read[-1][len(read[-1]) - len(context) :] == context
        read[-1] += reply
        read += [[]] if reply[-1] == EOS else []
    assert [decode(tokens[:-1]) for tokens in read[:-1]] == texts
    assert (collate(rows, dataset.layout).lengths == 0).any(1).sum() <= 2  # Only a split's last row has room left.
    assert dataset.tokenizer.prompt("(") == [BOS, 44]


def test_a_held_out_document_is_not_scored_if_training_has_a_copy(tmp_path):
    path = write(tmp_path / "a.jsonl", ({"text": text} for text in "abcdaexb"))
    dataset = build(path, text_canvases=2, heldout_fraction=0.5)
    assert [decode(example.reply[:-1]) for example in examples(dataset.heldout)] == ["e", "x"]


def test_each_epoch_is_shuffled_anew_across_files_and_skipping_resumes_exactly(tmp_path):
    for shard in ("ABCDE", "FGHIJ", "KLMNO"):
        write(tmp_path / f"{shard}.jsonl", ({"prompt": "p", "response": letter} for letter in shard))
    dataset = build(f"{tmp_path}/*.jsonl")
    order = first_letters(dataset, 5)
    assert sorted(order[:15]) == sorted(order[15:]) == list("ABCDEFGHIJKLMNO") and order[:15] != order[15:]
    assert len({(ord(letter) - 65) // 5 for letter in order[:5]}) > 1
    assert first_letters(dataset, 3, skip=12) == order[12:] and first_letters(dataset, 5, seed=1) != order
    assert first_letters(dataset, 2, batch_size=1, skip=5) == order[5:7]


def test_sources_mix_by_weight_and_resume(tmp_path):
    pairs = write(tmp_path / "pairs.jsonl", ({"de": str(n), "en": "ABC"[n % 3]} for n in range(9)))
    corpus = write(tmp_path / "corpus.jsonl", ({"body": "xxx"} for _ in range(900)))
    sources = SourceSettings(str(pairs), 3.0, "de", "en"), SourceSettings(str(corpus), text_column="body")
    dataset = build(sources=sources)
    order = first_letters(dataset, 10, batch_size=8)
    assert order.count("x") == 20 and first_letters(dataset, 2, batch_size=8, skip=13) == order[13:29]
    assert dataset.tokens_per_row == 0.75 * 2 + 0.25 * 16 and not dataset.tokenizer.plain
    with pytest.raises(dg.UsageError, match=r"mix them with data\.sources"):
        write(pairs, [{"prompt": "a", "response": "b"}]), write(corpus, [{"text": "a"}])
        build(tmp_path)


def test_a_token_budget_sets_the_steps(tmp_path):
    path = write(tmp_path / "a.jsonl", ({"prompt": "a", "response": "b" * size} for size in (3, 5)))
    config = dg.load_config("sft")
    apply_overrides(config, [("data.path", str(path)), ("train.tokens", "2e10"), ("data.heldout_fraction", "0")])
    assert build_experiment(to_settings(config)).record.settings.train.steps == 2e10 / (8 * 5)
    apply_overrides(config, [("train.steps", "3")])
    assert build_experiment(to_settings(config)).record.settings.train.steps == 3


def test_a_file_is_tokenised_again_only_if_it_or_the_tokenizer_changed(tmp_path, monkeypatch):
    read, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, file, notes: read.append(file[-7]) or encode(self, file, notes))

    def tokenised(**options):
        read.clear()
        dataset = build(f"{tmp_path}/*.jsonl", cache=str(tmp_path / "cache"), **options)
        return "".join(read), dataset.fingerprint

    _, edited = (write(tmp_path / f"{name}.jsonl", [{"text": name}]) for name in "ab")
    files, fingerprint = tokenised()
    assert files == "ab" and tokenised() == tokenised(text_canvases=1) == ("", fingerprint)
    edited = edited.rename(tmp_path / "c.jsonl")
    assert tokenised() == ("", fingerprint)
    for tokens in (tmp_path / "cache").glob("*/tokens"):
        tokens.write_bytes(b"")
    assert tokenised() == ("ac", fingerprint)
    os.utime(write(edited, [{"text": "z"}]), (1, 1))
    files, changed = tokenised()
    assert files == "c" and changed != fingerprint
    write_tokenizer(tmp_path)
    assert tokenised(tokenizer=HubTokenizer(tmp_path, (1,)))[0] == "ac"


def test_any_flipped_byte_of_the_cache_is_noticed_and_mended(tmp_path, monkeypatch):
    warnings, rng = [], random.Random(0)
    monkeypatch.setattr("diffusiongemma_jax.data.token_cache.log.warning", warnings.append)
    monkeypatch.setattr("diffusiongemma_jax.data.token_cache._BLOCK_BYTES", 64)
    pairs = [(f"q{number}", "word " * number) for number in range(12)]
    expected = examples(from_records(tmp_path, pairs, cache=str(tmp_path / "cache")).sources[0])
    files = [path for path in (tmp_path / "cache").glob("*/*") if path.stat().st_size]
    assert len(files) == 8
    for number, path in enumerate(files * 10, 1):
        flip(path, rng)
        assert examples(build(tmp_path / "a.jsonl", cache=str(tmp_path / "cache")).sources[0]) == expected
        assert sum("damaged, and is made again" in warning for warning in warnings) == number


def test_decay_that_leaves_a_files_times_alone_is_noticed_when_it_is_read(tmp_path, monkeypatch):
    remembered = functools.cache(lambda measure, path: measure(path))  # as for a large file whose times stay
    monkeypatch.setattr("diffusiongemma_jax.core.checksums.remembered", remembered)

    def rows():
        return examples(from_records(tmp_path, [("q", "word")], cache=str(tmp_path / "cache")).sources[0])

    expected = rows()
    assert rows() == expected  # This launch finds the cache whole, and remembers that.
    flip(next(tmp_path.glob("cache/*/tokens")), random.Random(0))
    with pytest.raises(OSError, match="token cache is damaged"):
        rows()
    assert rows() == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_is_only_as_large_as_its_rows_need_in_one_of_four_shapes(seed):
    rng, layout, shapes = random.Random(seed), Layout(100, 9, 4, EOS), set()
    for _ in range(100):
        rows = [[Example([7] * int(100 ** rng.random()), [8] * int(37 ** rng.random()))] for _ in range(2)]
        fitted, whole = collate(rows, layout.fitted_to(rows)), collate(rows, layout)
        assert (fitted.tokens.sum(), fitted.lengths.sum()) == (whole.tokens.sum(), whole.lengths.sum())
        shapes.add(fitted.tokens.shape + fitted.canvases.shape)
    assert len(shapes) == 4


def test_a_users_generator_may_vary_in_length():
    @dg.register("task", "count_up")
    @dataclasses.dataclass
    class CountUp:
        read, is_correct = ExactMatch.read, ExactMatch.is_correct

        def generate(self, rng):
            number = rng.randrange(10 ** rng.randint(3, 6))
            return Problem(str(number), str(number + 1))

    assert build(task="count_up", max_prompt_tokens=20).layout[:2] == (20, 8)
    with pytest.raises(dg.UsageError, match=r"Raise data\.max_prompt_tokens"):
        build(task="count_up", max_prompt_tokens=4)


def test_excluded_puzzles_leave_the_stream(tmp_path):
    before = build(task="sudoku4")
    (tmp_path / "test.txt").write_text(decode(first(before).prompt[1:-1]).replace("0", "."))
    after = build(task="sudoku4", exclude=str(tmp_path / "test.txt"))
    assert first(after) != first(before) and after.fingerprint != before.fingerprint
    assert first(after, 1) == first(before, 1)


@pytest.mark.parametrize("prefix", ["AT_IMPORT", "FILE.read_text()"])
def test_the_token_cache_follows_a_file_that_a_task_reads(tmp_path, prefix):
    (tmp_path / "task.py").write_text(
        "import dataclasses, pathlib, diffusiongemma_jax as dg\n"
        "FILE = pathlib.Path(__file__).with_name('prefix')\n"
        + ("AT_IMPORT = FILE.read_text()\n" if prefix == "AT_IMPORT" else "")
        + "@dg.register('task', 'prefixed')\n"
        "@dataclasses.dataclass\n"
        "class Prefixed:\n"
        f"    def read(self, problem): return problem._replace(prompt={prefix} + problem.prompt)\n"
        "    def is_correct(self, problem, reply): return True\n"
    )
    for text in ("old ", "new "):
        (tmp_path / "prefix").write_text(text)
        registry.run_user_file(tmp_path / "task.py")
        dataset = from_records(tmp_path, [("question", "answer")], task="prefixed")
        assert decode(first(dataset).prompt[1:-1]) == text + "question"


def test_a_task_tidies_and_checks_the_responses_that_it_trains_on(tmp_path):
    dataset = from_records(tmp_path, [("3102200002100320", "3142 2431 4213 1324")], task="sudoku")
    assert decode(first(dataset).reply[:-1]) == "3142243142131324"
    with pytest.raises(dg.UsageError, match="line 1: the task rejects"):
        from_records(tmp_path, [("3102200002100320", "3.14224E+15")], task="sudoku")
