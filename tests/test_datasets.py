import dataclasses
import itertools
import json

import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.pipeline import batches
from diffusiongemma_jax.hub.tokenizers import ByteTokenizer
from diffusiongemma_jax.tasks import ExactMatch, Problem

EOS = ByteTokenizer.EOS
decode = ByteTokenizer().decode


def build(path="", **settings):
    return DatasetBuilder(DataSettings(path=str(path), **settings), ByteTokenizer(), 4, EOS, 8, seed=0).build()


def from_records(tmp_path, pairs, **settings):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": p, "response": r}) for p, r in pairs))
    return build(tmp_path / "a.jsonl", **settings)


def test_long_and_empty_examples_are_handled_and_reported(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("diffusiongemma_jax.data.datasets.log.warning", warnings.append)
    pairs = [("a", "1234567"), ("b", "12345678"), ("c", ""), ("long prompt", "1")]
    dataset = from_records(tmp_path, pairs, max_canvases=2, max_prompt_tokens=5)
    fits, cut, empty = (list(dataset.train[index].reply) for index in range(len(dataset.train)))
    assert (decode(fits[:-1]), fits[-1], decode(cut), empty) == ("1234567", EOS, "12345678", [EOS])
    assert list(dataset.train[0].prompt) == dataset.tokenizer.prompt("a")
    assert [warning.split(": ")[1].split()[:5] for warning in warnings] == [
        ["1", "of", "4", "records", fate] for fate in ("cut", "kept", "dropped,")
    ]


def test_a_repeated_prompt_is_never_on_both_sides(tmp_path):
    dataset = from_records(tmp_path, [(str(n % 40), str(n)) for n in range(120)], heldout_fraction=0.1)
    train = {tuple(dataset.train[index].prompt) for index in range(len(dataset.train))}
    assert (len(dataset.train), len(dataset.heldout)) == (108, 4)
    assert not train & {tuple(example.prompt) for example in dataset.heldout}


@pytest.mark.parametrize("heldout_fraction", [0.0, 0.3])
def test_text_windows_are_contiguous_and_eos_marks_only_the_true_end(tmp_path, heldout_fraction):
    text = "".join(map(chr, range(40, 120)))
    (tmp_path / "a.txt").write_text(text)
    dataset = build(tmp_path / "a.txt", text_canvases=2, text_prompt_tokens=6, heldout_fraction=heldout_fraction)
    seen = []
    for examples in ([dataset.train[index] for index in range(len(dataset.train))], dataset.heldout):
        seen.append(set())
        for prompt, reply in examples:
            window = decode([token for token in [*prompt[1:], *reply] if token != EOS])
            assert prompt[0] == ByteTokenizer.BOS and len(prompt) <= 6 and window in text
            assert text.endswith(window) if EOS in reply else len(reply) == 8
            seen[-1] |= set(window)
    assert seen == ([set(text[:56]), set(text[56:])] if heldout_fraction else [set(text), set()])
    assert dataset.tokenizer.prompt("(") == [ByteTokenizer.BOS, 44]


def test_each_epoch_is_shuffled_anew_and_skipping_resumes_exactly(tmp_path):
    dataset = from_records(tmp_path, [("p", chr(65 + n)) for n in range(15)])

    def order(skip=0, seed=0):
        return np.concatenate(
            [batch.canvases[:, 0, 0] for batch in itertools.islice(batches(dataset, 6, seed, skip), 5)]
        ).tolist()

    first, second = order()[:15], order()[15:]
    assert sorted(first) == sorted(second) == list(range(69, 84)) and first != second
    assert order(skip=12)[:18] == order()[12:] and order(seed=1) != order()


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
    first = build(task="sudoku4")
    (tmp_path / "test.txt").write_text(decode(first.train[0].prompt[1:-1]).replace("0", "."))
    second = build(task="sudoku4", exclude=str(tmp_path / "test.txt"))
    assert list(second.train[0].prompt) != list(first.train[0].prompt) and second.fingerprint != first.fingerprint
    assert list(second.train[1].prompt) == list(first.train[1].prompt)


@pytest.mark.parametrize("skip", [0, 5])
def test_batches_of_one(tmp_path, skip):
    assert next(batches(from_records(tmp_path, [("a", "b")]), 1, 0, skip)).prompt.shape == (1, 3)


def test_a_task_tidies_and_checks_the_responses_that_it_trains_on(tmp_path):
    dataset = from_records(tmp_path, [("3102200002100320", "3142 2431 4213 1324")], task="sudoku")
    assert decode(dataset.train[0].reply[:-1]) == "3142243142131324"
    with pytest.raises(dg.UsageError, match="line 1: sudoku rejects"):
        from_records(tmp_path, [("3102200002100320", "3.14224E+15")], task="sudoku")
