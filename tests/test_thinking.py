import dataclasses
import json
from unittest import mock

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.settings import DataSettings, MeshSettings, Settings
from diffusiongemma_jax.hub.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.hub.prompts import with_thinking
from diffusiongemma_jax.hub.tokenizers import HubTokenizer
from diffusiongemma_jax.lm import prepare
from diffusiongemma_jax.store.sources import open_source
from diffusiongemma_jax.training import experiment
from tests.checkpoints import LLAMA_CONFIG, SPECIALS, published_template, write_model, write_tokenizer

GEMMA4 = [*SPECIALS, "<|think|>"]
CHATML = [*SPECIALS[:3], "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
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
    assert "unless thought_column names it" in cli(*flags)[2]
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
