"""Which tokens of a conversation are the prompt, and which are supervised."""

import datetime
import json

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from tests.tiny_checkpoints import (
    END_OF_TURN,
    LLAMA_CONFIG,
    SPECIALS,
    TEMPLATE,
    published_template,
    write_model,
    write_tokenizer,
)

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who is the model?"},
    {"role": "assistant", "content": "model"},
    {"role": "user", "content": "And 2 + 2?"},
    {"role": "assistant", "content": "Four, naïvely."},
]
WEATHER = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALL = {"role": "assistant", "content": "", "tool_calls": [WEATHER]}
GEMMA4 = SPECIALS[3:]
CHATML = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]


def shown(cli, tmp_path, model, *records):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return cli.json("data", "--config=sft", f"--config.init={model}", f"--config.data.path={tmp_path}/a.jsonl")


@pytest.mark.parametrize(
    ("name", "marks", "header"),
    [
        ("diffusion_gemma", GEMMA4, "<|turn>model\n"),
        ("gemma4_v5", GEMMA4, "<|turn>model\n"),
        ("gemma4_v10", GEMMA4, "<|turn>model\n<|channel>thought\n<channel|>"),  # the 26B parent's
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"], "<start_of_turn>model\n"),
        ("llama3_2", ["<|start_header_id|>", "<|eot_id|>", "<|end_header_id|>"], "assistant<|end_header_id|>\n\n"),
        ("smollm2", CHATML, "<|im_start|>assistant\n"),
        ("qwen3", CHATML, "<|im_start|>assistant\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and value[0] != "<" and "|" not in value else "",
)
def test_each_of_the_assistants_turns_is_trained_after_its_inference_prompt(cli, tmp_path, name, marks, header):
    import transformers

    template = published_template(name)
    model = write_model(tmp_path / "model", LLAMA_CONFIG, template=template, specials=SPECIALS[:3] + marks)
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    examples = shown(cli, tmp_path, model, {"messages": CHAT})
    thought = "<think>\n\n</think>\n\n" if name == "qwen3" else ""
    for example, turn in zip(examples, (2, 4), strict=True):
        expected = theirs.apply_chat_template(CHAT[:turn], add_generation_prompt=True, return_dict=False)
        assert example["prompt_tokens"] == expected and example["prompt"].endswith(header)
        assert expected.count(theirs.bos_token_id) == (marks is not CHATML)
        assert theirs.decode(example["response_tokens"]) == thought + CHAT[turn]["content"] + marks[1]
        # The model's own config names only the end of a document.
        assert example["stops"]


def test_a_turn_of_weight_zero_and_the_turns_of_a_prompt_are_not_trained(cli, tmp_path):
    model = write_model(tmp_path / "model")
    unweighted = [message | {"weight": 0} if index == 2 else message for index, message in enumerate(CHAT)]
    share_gpt = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]} for m in CHAT
    ]
    records = {"messages": unweighted}, {"prompt": CHAT[:4], "completion": CHAT[4:]}, {"conversations": share_gpt}
    examples = shown(cli, tmp_path, model, *records)
    assert [example["response"] for example in examples] == ["Four, naïvely."] * 2 + ["model", "Four, naïvely."]
    assert len({examples[index]["prompt"] for index in (0, 1, 3)}) == 1


def test_a_base_model_without_a_template_takes_pairs_and_refuses_conversations(cli, tmp_path):
    model = write_model(tmp_path / "model", LLAMA_CONFIG, template=None)
    (example,) = shown(cli, tmp_path, model, {"prompt": "2+2=", "completion": "4"})
    assert (example["prompt"], example["response"], example["response_tokens"][-1]) == ("<bos>2+2=", "4", 1)
    with pytest.raises(AssertionError, match=r"line 1: .*no chat template"):
        shown(cli, tmp_path, model, {"messages": CHAT})


@pytest.mark.parametrize(
    ("template", "messages", "saying"),
    [
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), CHAT[:2], "message 1, .* 'system'"),
        ("deepseek_r1_distill", [CHAT[0] | {"content": "e"}, *CHAT[:2]], "leaves out message 1"),  # It keeps the last.
        ("qwen3", [{"role": "human", "content": "Hi"}], "message 1, whose role is 'human'"),
        ("qwen3", [CHAT[1] | {"context": "A passage."}], "no use of 'context' in message 1"),
        ("smollm2", [CHAT[1], CALL, CHAT[3]], "no use of 'tool_calls' in message 2"),
        (None, [CHAT[1] | {"name": "Ada"}], "no place for 'name'"),
    ],
    ids=["system", "second system", "role", "key", "tool call", "no template"],
)
def test_what_the_model_would_never_see_is_refused(tmp_path, template, messages, saying):
    write_tokenizer(tmp_path, template=template if not template or "{" in template else published_template(template))
    with pytest.raises(dg.UsageError, match=saying):
        HubTokenizer(tmp_path, (1,)).prompt(messages)


def test_keys_that_a_template_reads_or_that_hold_nothing_are_taken(tmp_path):
    write_tokenizer(tmp_path, template=published_template("qwen3"))
    tokenizer = HubTokenizer(tmp_path, (1,))
    result = {"role": "tool", "tool_call_id": "7", "content": "dry"}
    messages = [CHAT[1] | {"name": None}, CHAT[2] | {"reasoning_content": "Hm"}, CHAT[3], CALL, result]
    assert '"city": "Oslo"' in tokenizer.spell(tokenizer.prompt(messages))
    with pytest.raises(dg.UsageError, match="no place for 'tool_calls'"):
        ByteTokenizer().prompt(messages)


def test_a_response_that_the_template_changes_is_refused(tmp_path):
    write_tokenizer(tmp_path, template=TEMPLATE.replace("| trim", "| replace('  ', ' ')"))
    tokenizer = HubTokenizer(tmp_path, (END_OF_TURN,))
    assert tokenizer.spell(tokenizer.reply("Code?", "if a: b")) == "if a: b<turn|>"
    with pytest.raises(dg.UsageError, match="changes this response"):
        tokenizer.reply("Code?", "if a:\n    b")


def test_a_fixed_date_is_what_the_template_writes(tmp_path):
    format = "%A %-d %B %Y, 100%%d, %j"
    write_tokenizer(tmp_path, template=f"{{{{ strftime_now('{format}') }}}}\n" + TEMPLATE)
    today = HubTokenizer(tmp_path, (1,))
    leap_day = today.on_date("2024-02-29")
    assert leap_day.spell(leap_day.prompt("Hi")).startswith(datetime.date(2024, 2, 29).strftime(format) + "\n<bos>")
    assert leap_day.writes_date and leap_day.fingerprint() == today.fingerprint()
    assert leap_day.cache_key() != today.cache_key() == today.on_date(datetime.date.today().isoformat()).cache_key()
    with pytest.raises(dg.UsageError, match="YYYY-MM-DD"):
        today.on_date("2023-02-29")
    write_tokenizer(tmp_path)
    dateless = HubTokenizer(tmp_path, (1,))
    assert not dateless.writes_date and dateless.cache_key() == dateless.on_date("2024-02-29").cache_key()


def test_training_on_documents_leaves_the_template_for_messages(tmp_path):
    write_tokenizer(tmp_path)
    chatting, plain = (HubTokenizer(tmp_path, (1,), plain) for plain in (False, True))
    assert plain.spell(plain.prompt("Hi")) == "<bos>Hi" and plain.prompt(CHAT[:2]) == chatting.prompt(CHAT[:2])


def test_a_template_that_refuses_a_conversation_is_quoted(tmp_path):
    write_tokenizer(tmp_path, template=published_template("gemma3"))
    with pytest.raises(dg.UsageError, match="roles must alternate"):
        HubTokenizer(tmp_path, (1,)).prompt([CHAT[1], CHAT[3]])


def test_data_marks_the_supervised_span_and_escapes_control_codes(cli, tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer\n[red]Hi,\x1b[2J0042\nsecond,x\n")
    code, out, _ = cli("data", "--config=sft", f"--config.data.path={tmp_path}/a.csv", "--limit=1")
    assert code == 0 and "line 2" in out and "[red]Hi" in out and "⟦\\x1b[2J0042<eos>⟧" in out and "second" not in out


@pytest.mark.parametrize("thought", ["", "<|channel>thought\n<channel|>"])
def test_the_supervised_span_comes_from_the_template(tmp_path, thought):
    raw = write_tokenizer(tmp_path, thought)
    tokenizer = HubTokenizer(tmp_path, (1, END_OF_TURN))
    prompt, reply = tokenizer.prompt("Hi"), tokenizer.reply("Hi", " model ")
    assert raw.decode(prompt, skip_special_tokens=False) == f"<bos><|turn>user\nHi<turn|>\n<|turn>model\n{thought}"
    assert raw.decode(reply, skip_special_tokens=False) == "model<turn|>"
    assert tokenizer.prompt([{"role": "user", "content": "Hi"}]) == prompt
    assert tokenizer.reply("Hi", "") == [END_OF_TURN]
    assert tokenizer.decode(raw.encode("<|channel>thought\nhmm<channel|>Yes").ids) == "Yes"
    unclosed = raw.encode("<|channel>thought\n42", add_special_tokens=False).ids
    assert (tokenizer.decode(unclosed), tokenizer.decode(unclosed, cut=True)) == ("42", "")


def test_bytes_survive_a_round_trip_and_special_tokens_cannot_hide():
    tokenizer = ByteTokenizer()
    assert tokenizer.decode(tokenizer.reply("", "naïve 日本\x00")[:-1]) == "naïve 日本\x00"
    assert tokenizer.decode([tokenizer.PAD, *tokenizer.document("1").tolist()]) == "\ufffd1"
