import dataclasses
import json
from unittest import mock

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core.settings import DataSettings, MeshSettings, Settings
from diffusiongemma_jax.lm import prepare
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.prompts import with_thinking
from diffusiongemma_jax.training import experiment
from tests.tiny_checkpoints import LLAMA_CONFIG, SPECIALS, published_template, write_model, write_tokenizer

GEMMA4 = [*SPECIALS, "<|think|>"]
CHATML = [*SPECIALS[:3], "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
R1_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
ASKED = [{"role": "user", "content": "Why?"}]


def data_flags(tmp_path, records, *flags):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "data", "--config=sft", f"--config.data.path={tmp_path}/a.jsonl", *flags


@pytest.mark.parametrize(
    ("name", "specials", "thinking"),
    [
        ("diffusion_gemma", GEMMA4, "<|channel>thought\nHm, 1\n2\n<channel|>So<turn|>"),
        ("gemma4_v10", GEMMA4, "<|channel>thought\nHm, 1\n2\n<channel|>So<turn|>"),
        ("qwen3", CHATML, "<think>\nHm, 1\n2\n</think>\n\nSo<|im_end|>"),
        ("qwen3_5_think", CHATML, "Hm, 1\n2\n</think>\n\nSo<|im_end|>"),  # Its prompt opens the thought.
    ],
    ids=["diffusion_gemma", "gemma4", "qwen3", "qwen3_5"],
)
def test_a_thought_is_trained_after_the_prompt_that_think_gives_and_is_read_back(
    cli, tmp_path, name, specials, thinking
):
    import transformers

    model = write_model(tmp_path / "model", LLAMA_CONFIG, template=published_template(name), specials=specials)
    theirs, lm = transformers.AutoTokenizer.from_pretrained(model), dg.load(model)
    records = [
        {"prompt": "Why?", "response": "So", "work": "Hm, 1\n2"},
        {"messages": [*ASKED, {"role": "assistant", "content": "So", "reasoning_content": "Hm, 1\n2"}]},
        {"messages": [*ASKED, {"role": "assistant", "content": "So"}, *ASKED], "work": "Hm, 1\n2"},
        {"prompt": "Why?", "response": "So", "work": ""},
    ]
    examples = cli.json(*data_flags(tmp_path, records, f"--config.init={model}", "--config.data.thought_column=work"))
    for example, think in zip(examples, (True, True, True, False), strict=True):
        prompt, reply = example["prompt_tokens"], example["response_tokens"]
        options = {"add_generation_prompt": True, "enable_thinking": think, "return_dict": False}
        assert prompt == theirs.apply_chat_template(ASKED, **options)
        assert prompt == prepare(lm, ["Why?"], 0, {"think": think, "max_new_tokens": 9})[1][0].tokens
        assert theirs.decode(reply) == (thinking if think else "So" + specials[4])
        assert lm.tokenizer.split(reply[:-1], False, prompt) == ("Hm, 1\n2" * think, "So")
        if think:
            closed = reply.index(6)
            assert lm.tokenizer.split(reply[:closed], True, prompt) == ("Hm, 1\n2", "")
            assert lm.tokenizer.split(reply[:closed], False, prompt) == ("", "Hm, 1\n2\n")


def thinker(tmp_path, name):
    specials = GEMMA4 if "gemma" in name else [*CHATML, R1_END]
    write_tokenizer(tmp_path, template=published_template(name), specials=specials)
    return HubTokenizer(tmp_path, (1,)).for_training().for_thinking(True)


@pytest.mark.parametrize("special_tokens", [False, True])
@pytest.mark.parametrize(
    ("name", "response", "trained"),
    [
        ("deepseek_r1_distill", "<think>\nHm\n</think>\n\nSo", "Hm\n</think>\n\nSo"),  # Its prompt opens the thought.
        ("deepseek_r1_distill", "Hm\n</think>\n\nSo", "Hm\n</think>\n\nSo"),
        ("deepseek_r1_distill_v2", "<think>Hm</think>So", "<think>Hm</think>So"),  # It drops every thought.
        ("smollm2", "<think>Hm</think>\nSo", "<think>Hm</think>\nSo"),  # It knows nothing of thoughts.
        ("qwen3", " <think>Hm</think>So", "<think>\nHm\n</think>\n\nSo"),
        ("qwen3_5_think", "<think>\nHm\n</think>\n\nSo", "Hm\n</think>\n\nSo"),
        ("diffusion_gemma", "<|channel>thought\nHm<channel|>So", "<|channel>thought\nHm\n<channel|>So"),
    ],
)
def test_a_thought_that_starts_a_response_is_trained_as_one(tmp_path, name, response, trained, special_tokens):
    tokenizer = thinker(tmp_path, name).with_special_tokens(special_tokens)
    *reply, stop = tokenizer.reply("Why?", response)
    assert reply == tokenizer.with_special_tokens(True).document(trained).tolist() and stop in tokenizer.stop_tokens
    assert tokenizer.split(reply, False, tokenizer.prompt("Why?")) == ("Hm", "So") == tokenizer.thought_in(response)


def test_a_thought_that_the_prompt_opens_is_always_closed(tmp_path):
    tokenizer = thinker(tmp_path, "deepseek_r1_distill")
    assert tokenizer.spell(tokenizer.reply("Why?", "So")) == "\n</think>\n\nSo" + R1_END
    assert tokenizer.spell(tokenizer.reply("Why?", "So", "Hm")) == "Hm\n</think>\n\nSo" + R1_END
    mention = tokenizer.reply("Why?", "Write </think>.", "Is it </think>?")
    assert tokenizer.split(mention[:-1]) == ("Is it </think>?", "Write </think>.")


@pytest.mark.parametrize(
    ("name", "response", "thought", "saying"),
    [
        ("qwen3", "<think>\nHm, and so", "", "unclear"),
        ("qwen3", "<think>a</think>b<think>c</think>d", "", "unclear"),
        ("deepseek_r1_distill", "Hm</think>So", "", "unclear"),
        ("qwen3", "<think>Hm</think>So", "Hm", "another in its response"),
    ],
)
def test_a_thought_that_could_be_read_in_two_ways_is_refused(tmp_path, name, response, thought, saying):
    with pytest.raises(dg.UsageError, match=saying):
        thinker(tmp_path, name).reply("Why?", response, thought)


def test_a_thought_is_refused_after_a_prompt_that_has_closed_one(tmp_path):
    with pytest.raises(dg.UsageError, match="thinking off"):
        thinker(tmp_path, "gemma4_v10").for_thinking(False).reply("Why?", "<|channel>thought\nHm<channel|>So")


def test_an_empty_thought_is_trained_where_a_response_has_one(tmp_path):
    tokenizer = thinker(tmp_path, "diffusion_gemma").for_thinking(False)
    reply = tokenizer.reply("Why?", "<|channel>thought\n<channel|>So")
    assert reply == [*tokenizer.unwritten_thought("Why?"), *tokenizer.reply("Why?", "So")] and reply[0] == 5


def test_an_earlier_turn_loses_the_thought_that_it_starts_with_as_in_transformers(tmp_path):
    import transformers

    messages = [*ASKED, {"role": "assistant", "content": "<think>\nHm\n</think>\n\nSo"}, *ASKED]
    ours = thinker(tmp_path, "qwen3").prompt(messages)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours == theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert "Hm" not in theirs.decode(ours)


def test_the_byte_tokenizer_thinks_as_its_exported_template_does(tmp_path):
    ByteTokenizer().save(tmp_path)
    for think, thought in ((True, "é <think>"), (False, "")):
        ours, theirs = (one.for_thinking(think) for one in (ByteTokenizer(), HubTokenizer(tmp_path, (1,))))
        assert ours.prompt("Why?") == theirs.prompt("Why?") and (ours.THINK in ours.prompt("Why?")) == think
        assert (reply := ours.reply("Why?", "So", thought)) == theirs.reply("Why?", "So", thought)
        assert ours.split(reply[:-1]) == (thought, "So")


def test_what_cannot_think_is_refused(cli, tmp_path):
    model = write_model(tmp_path / "model")
    cli.refuses("sample", f"--checkpoint={model}", "--prompt=Hi", "--think", saying="thinking switch")
    flags = data_flags(tmp_path, [{"prompt": "Why?", "response": "So", "thought": "Hm"}], f"--config.init={model}")
    cli.refuses(*flags, "--config.data.thought_column=thought", saying="no place for a thought")
    cli.refuses(*flags, "--config.data.thought_column=thuoght", saying="'thuoght'")
    assert "unless thought_column names" in cli(*flags)[2]
    write_tokenizer(tmp_path, template=None)
    with pytest.raises(dg.UsageError, match="thinking switch"):
        with_thinking(HubTokenizer(tmp_path, (1,)), False)


def test_the_data_decides_whether_a_run_can_think(tiny_run, tmp_path):
    (tmp_path / "a.txt").write_text("To be, or not to be. " * 200)
    (tmp_path / "a.csv").write_text("prompt,thought,response\n1+1,hm,2\n")
    source = open_source(tiny_run)
    thinking = dataclasses.replace(source, sampler=dataclasses.replace(source.sampler, think=True))
    plain = dataclasses.replace(source, tokenizer=ByteTokenizer(plain=True))

    def think(init, file, **sampler):
        data = DataSettings(f"{tmp_path}/{file}", thought_column="thought" * (file == "a.csv"))
        with mock.patch.object(experiment, "open_init", return_value=init):
            settings = Settings(init=str(tiny_run), data=data, sampler=sampler, mesh=MeshSettings(data=1))
            return experiment.build_experiment(settings).sampler.think

    assert think(thinking, "a.txt") is None and think(thinking, "a.csv") and think(plain, "a.csv", think=True)
    with pytest.raises(dg.UsageError, match="does not apply to plain text"):
        think(source, "a.txt", think=True)


def test_eval_reads_the_answer_and_counts_the_thought(tiny_run, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response\n1+1,2\n")
    reply = ByteTokenizer().reply("", "2", "maybe 3")
    scores = dg.evaluate(tiny_run, task="exact_match", data=tmp_path / "a.csv", think=True, fixed=[reply])
    assert (scores["accuracy"], scores["mean_tokens"], scores["thought_rate"]) == (1, len(reply), 1)
    assert (scores["replies"][0]["thought"], scores["replies"][0]["text"]) == ("maybe 3", "2")
    with pytest.raises(dg.UsageError, match="no room for a thought"):
        dg.load(tiny_run).generate(["1+1"], think=True, fixed=["_"])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_thought_is_read_back_when_its_tags_are_not_tokens(tmp_path, name):
    write_tokenizer(tmp_path, template=published_template(name), specials=CHATML[:-2])
    tokenizer = HubTokenizer(tmp_path, (1,)).for_training().for_thinking(True)
    reply = tokenizer.reply("Why?", "So", "Hm")
    assert tokenizer.split(reply[:-1], False, tokenizer.prompt("Why?")) == ("Hm", "So")
