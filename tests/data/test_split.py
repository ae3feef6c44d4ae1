import hashlib
import json
import random
import re

import numpy as np
import pytest

from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.sources import DataSources
from diffusiongemma_jax.data.split import question_hash
from diffusiongemma_jax.data.trained_on import TrainedOn
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer

BYTES = ByteTokenizer()


def builder(path, records, scored=1000, inherited=TrainedOn, **settings):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    data = DataSettings(str(path), **{"heldout_fraction": 0.25} | settings)
    return DatasetBuilder(data, BYTES, ModelConfig(), scored, 0, inherited=inherited)


def numbers(prompts):
    return {int(re.search(r"(?i)item\s+(\d+)", BYTES.spell(list(map(int, tokens))))[1]) for tokens in prompts}


def sft_sides(builder):
    dataset = builder.build()
    return tuple(numbers(row[0].prompt for row in rows) for rows in (dataset.sources[0], dataset.heldout))


def rl_sides(builder):
    prompts = builder.for_prompts(200).build()
    return tuple(numbers(prompt.tokens for prompt in rows) for rows in (prompts.sources[0], prompts.heldout))


def pairs(count):
    return [{"prompt": f"item {number}", "response": "a"} for number in range(count)]


def lowest_64_bits(number):
    return int.from_bytes(hashlib.sha256(f"item {number}".encode()).digest()[:8])


def asked_anyhow(rng, number):
    question = rng.choice(["item {}", "Item  {} ", "ITEM\xa0{}\n"]).format(number)
    parts = [{"type": "text", "text": question}]
    turns = [("system", "Be kind.")] * rng.randint(0, 1) + [("user", parts), ("assistant", "a")]
    turns += [("user", "More?"), ("assistant", "b")] * rng.randint(0, 1)
    chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
    return rng.choice([chat, {"question": question, "answer": "a", "system": rng.choice(["", "Be brief."])}])


@pytest.mark.parametrize("seed", range(5))
def test_a_records_side_depends_on_its_question_alone_in_every_stage(tmp_path, seed):
    rng = random.Random(seed)
    for sides in (sft_sides, rl_sides):
        present = set(rng.choices(range(300), k=rng.randint(20, 200)))
        records = [asked_anyhow(rng, number) for number in [*present] * 2]
        most = rng.choice([3, 1000])
        trained, scored = sides(builder(tmp_path / "a.jsonl", records, most))
        held_out = {number for number in present if lowest_64_bits(number) < 2**62}
        assert trained == present - held_out
        assert scored == set(sorted(held_out, key=lowest_64_bits)[:most])


def test_prompts_keep_every_column_and_their_place_when_a_cached_file_moves(tmp_path):
    records = [{"prompt": "q" * size, "Chosen": "yes", "rejected": [1.5]} for size in (1, 300, 2)]
    first = builder(tmp_path / "a.jsonl", records, heldout_fraction=0.0).for_prompts(200).build()
    moved = builder(tmp_path / "b.jsonl", records, heldout_fraction=0.0).for_prompts(200).build()
    prompt = moved.sources[0][1]
    assert (prompt.place, list(prompt.tokens)) == (f"{tmp_path}/b.jsonl, line 3", BYTES.prompt("qq"))
    assert prompt.record == {"prompt": "qq", "chosen": "yes", "rejected": [1.5]}
    records[0]["rejected"] = [2]
    edited = builder(tmp_path / "b.jsonl", records, heldout_fraction=0.0).for_prompts(200).build()
    assert first.fingerprint == moved.fingerprint != edited.fingerprint


def test_a_later_stage_scores_nothing_that_an_earlier_one_trained_on(tmp_path):
    first = builder(tmp_path / "a.jsonl", pairs(200), heldout_fraction=0.1)
    second = builder(tmp_path / "a.jsonl", pairs(200), inherited=lambda: first.build().trained_on, heldout_fraction=0.5)
    trained, scored = sft_sides(first)
    assert rl_sides(second)[1] == sft_sides(second)[1] == scored
    known = second.for_prompts(200).build().trained_on.has([question_hash(f"item {number}") for number in range(200)])
    assert set(np.flatnonzero(known)) == trained


@pytest.mark.parametrize(("count", "held"), [(3, 0), (20, 5), (200, 8)])
def test_a_run_of_format_version_1_keeps_the_lowest_hashes_of_its_data(tmp_path, count, held):
    lowest = set(sorted(range(count), key=lowest_64_bits)[:held])
    old = builder(tmp_path / "a.jsonl", pairs(count), 8, split="version_1")
    assert sft_sides(old) == rl_sides(old) == (set(range(count)) - lowest, lowest)


@pytest.mark.parametrize("stage", [lambda one: one.build(), lambda one: one.for_prompts(200).build()])
def test_overlap_is_of_the_question_that_is_answered(tmp_path, stage):
    def chat(*questions):
        masked = {"role": "assistant", "content": "a", "weight": 0}
        return [turn for text in questions for turn in ({"role": "user", "content": text}, masked)][:-1]

    chats = [chat("example", "old"), chat("plain"), chat("first", "Go on")]
    records = [{"prompt": one, "response": "a"} for one in chats]
    known = stage(builder(tmp_path / "a.jsonl", records, heldout_fraction=0.0)).trained_on
    seen = ["old", chat("example", "old"), chat("example", "plain"), chat("first", "Go on")]
    new = ["new", chat("example", "new"), chat("other", "Go on")]
    assert [known.count([prompt], []) for prompt in seen + new] == [1] * 4 + [0] * 3


def test_a_puzzle_is_the_same_however_a_file_spells_it(tmp_path):
    worded = {"prompt": "Make 17 from 3, 16 and 67.", "nums": [3, 16, 67], "target": 17}
    spellings = [worded, {"input": "16,3,67", "output": "17"}, {"nums": [67, 3, 16], "target": 17}]
    for record in spellings:
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        data = DataSettings(task="countdown", exclude=str(tmp_path / "a.jsonl"))
        assert DataSources(data, 0, "pairs").excluded() == {"67,16,3=17"}
