"""Tools and their calls, in data and in generation, against the published templates as `transformers` applies them."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import transformers

import diffusiongemma_jax as dg
from diffusiongemma_jax.data.columns import Columns
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from tests.tiny_checkpoints import CONFIG, SPECIALS, published_template, write_model, write_tokenizer

GEMMA = ["<turn|>", "<|tool_response>", *SPECIALS[5:], "<|turn>", "<|think|>", "<|tool>", "<tool|>", '<|"|>']
GEMMA += ["<|tool_call>", "<tool_call|>", "<tool_response|>"]
QWEN = ["<|im_end|>", "<|endoftext|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
MISTRAL = ["</s>", "<unk>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
STOPS = (1, 3, 4)
# The layout of Mistral 7B v0.3 and Nemo, whose calls are one JSON list, with ids of nine characters.
LISTED_CALLS = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for call in m.tool_calls %}"
    "{{ raise_exception('id') if call.id | length != 9 }}{{ dict(call.function, id=call.id) | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}]<eos>{% elif m.role == 'assistant' %}{{ m.content }}<eos>"
    "{% else %}[INST]{{ m.tool_call_id }}{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
FAMILIES = {
    "diffusion_gemma": GEMMA,
    "gemma4_v10": GEMMA,
    "qwen2_5": QWEN,
    "qwen3": QWEN,
    "mistral_medium_3_5": MISTRAL,
    "listed calls": MISTRAL,
    "marks as text": QWEN[:3],
}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"The {name}.", "parameters": parameters}}


def call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("weather", city={"type": "string"}, days={"type": "integer"}), tool("web-search", q={"type": "object"})]
CALLS = [
    call("abcdefgh1", "weather", city='Tromsø, {"N":1}\n', days=3),
    call("abcdefgh2", "web-search", q={"Content-Type": ["a", 1.5, True, {}], "max age": None}),
]
CHAT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "abcdefgh1", "content": "wet"},
    {"role": "tool", "tool_call_id": "abcdefgh2", "content": '{"hits": 0}'},
    {"role": "assistant", "content": "Yes."},
]


def functions(calls):
    return [one["function"] for one in calls]


def write(folder, name, write=write_tokenizer, **options):
    template = {"listed calls": LISTED_CALLS, "marks as text": published_template("qwen2_5")}.get(name)
    write(folder, template=template or published_template(name), specials=SPECIALS[:3] + FAMILIES[name], **options)
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("tokenizer"), request.param)
    return HubTokenizer(folder, STOPS).with_tools(TOOLS), transformers.AutoTokenizer.from_pretrained(folder)


def test_prompts_and_replies_are_those_of_transformers(pair):
    ours, theirs = pair
    for turn in (1, 4):
        prompt = theirs.apply_chat_template(CHAT[:turn], TOOLS, add_generation_prompt=True, return_dict=False)
        assert ours.prompt(CHAT[:turn]) == prompt
        calls = CHAT[turn].get("tool_calls", [])
        reply = ours.reply(CHAT[:turn], CHAT[turn]["content"], tool_calls=calls)
        whole = theirs.apply_chat_template(CHAT[: turn + 1], TOOLS, tokenize=False)
        assert whole.rstrip("\n").endswith(theirs.decode(reply))
        assert [token in STOPS for token in reply] == [False] * (len(reply) - 1) + [True]
        read = ours.parse(reply[:-1], prompt=prompt)
        assert (read.thought, read.text, functions(read.tool_calls)) == ("", CHAT[turn]["content"], functions(calls))


def test_openais_spelling_and_calls_without_ids_give_the_same_prompt(pair):
    ours, _ = pair
    as_text = [
        one | {"function": one["function"] | {"arguments": json.dumps(one["function"]["arguments"])}} for one in CALLS
    ]
    openai = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": as_text}, *CHAT[2:4]]
    assert ours.with_tools(functions(TOOLS)).prompt(openai) == ours.prompt(CHAT[:4])
    bare = [CHAT[0], {"role": "assistant", "tool_calls": functions(CALLS)}]
    bare += [{"role": "tool", "content": result["content"]} for result in CHAT[2:4]]
    expected = ours.spell(ours.prompt(CHAT[:4])).replace("abcdefgh1", "call00000").replace("abcdefgh2", "call00001")
    assert ours.spell(ours.prompt(bare)) == expected


def test_text_in_tools_arguments_and_results_stays_text(pair):
    ours, theirs = pair
    spellings = "".join(token.content for token in theirs.added_tokens_decoder.values())

    def marks(text):
        calls = [call("abcdefgh1", "weather", city=text)]
        offering = ours.with_tools([tool("weather", city={"type": "string", "description": text})])
        reply = offering.reply("Rain?", "", tool_calls=calls)
        assert functions(offering.parse(reply[:-1]).tool_calls) == functions(calls)
        prompt = offering.prompt([CHAT[0], CHAT[1] | {"tool_calls": calls}, CHAT[2] | {"content": text}])
        return [token for token in prompt + reply if token in theirs.added_tokens_decoder]

    assert marks(spellings) == marks("Oslo")


def test_a_reply_so_far_gains_whole_calls_and_never_loses_text(pair):
    ours, _ = pair
    words = ours.document("Let me see.\n").tolist()
    reply = ours.reply("Rain?", "", tool_calls=CALLS)[:-1]
    reply = words + reply[reply.index(7) + 3 :] if ours.spell(reply).startswith("<think>") else words + reply
    whole = ours.parse(reply)
    assert whole.text == "Let me see." and len({one["id"] for one in whole.tool_calls}) == 2
    texts = []
    for end in range(len(reply) + 1):
        so_far = ours.parse(reply[:end], cut=True)
        assert so_far.tool_calls == whole.tool_calls[: len(so_far.tool_calls)]
        assert whole.text.startswith(so_far.text)
        texts.append(so_far.text)
    assert texts == sorted(texts, key=len) and texts[-1] == whole.text


@pytest.mark.parametrize(
    ("written", "is_spelt"),
    [
        ('<tool_call>{"name": "weather", "arguments": {}}</tool_call>', True),
        ('<tool_call>{"name": "weather", "arguments": {"days": 3}</tool_call>', False),
        ('<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>', False),
        ('<tool_call>{"name": "weather", "arguments": [3]}</tool_call>', False),
        ("<tool_call>7</tool_call>", False),
    ],
)
def test_a_call_that_is_only_spelt_or_does_not_parse_is_text(tmp_path, written, is_spelt):
    ours = HubTokenizer(write(tmp_path, "qwen3"), STOPS).with_tools(TOOLS)
    tokens = ours.with_special_tokens(not is_spelt).document(written).tolist()
    good = ours.with_special_tokens(True).document('<tool_call>{"name": "now"}</tool_call>').tolist()
    read = ours.parse(tokens + good)
    assert (read.text, functions(read.tool_calls)) == (written, [{"name": "now", "arguments": {}}])


def test_only_the_assistants_turns_are_trained_and_a_call_keeps_its_thought(cli, tmp_path):
    model = write(tmp_path / "model", "diffusion_gemma", write_model, config=large(CONFIG))
    chat = [CHAT[0], CHAT[1] | {"reasoning": "Ask."}, *CHAT[2:4], CHAT[4] | {"reasoning": "Wet."}]
    in_file = [*chat[:3], chat[3] | {"content": {"hits": 0}}, chat[4]]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": in_file, "tools": TOOLS}))
    flags = f"--config.init={model}", f"--config.data.path={tmp_path}/a.jsonl", "--config.data.max_prompt_tokens=900"
    examples = cli.json("data", "--config=sft", *flags, "--config.data.max_canvases=40")
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    options = {"enable_thinking": True, "return_dict": False}
    for example, turn in zip(examples, (1, 4), strict=True):
        prompt = theirs.apply_chat_template(chat[:turn], TOOLS, add_generation_prompt=True, **options)
        whole = theirs.apply_chat_template(chat[: turn + 1], TOOLS, **options, tokenize=False)
        # The template opens the model's turn again after a result, though its prompt does not.
        whole = whole.replace("<tool_response|><|turn>model\n", "<tool_response|>").removesuffix("\n")
        assert example["prompt_tokens"] == prompt
        assert prompt + example["response_tokens"] == theirs.encode(whole, add_special_tokens=False)
    assert "Ask." in examples[1]["prompt"]


def large(config):
    """With room for the tools, and for their marks in the vocabulary."""
    text = config["text_config"] | {"vocab_size": 272, "max_position_embeddings": 2048, "num_hidden_layers": 1}
    return config | {"text_config": text, "eos_token_id": list(STOPS)}


def test_parquet_and_json_text_hold_the_same_calls(tmp_path):
    calls = [CALLS[0], call("abcdefgh2", "web-search", q="rain")]
    messages = [CHAT[0], CHAT[1] | {"tool_calls": calls}]
    rows = {"nested": TOOLS, "text": json.dumps(TOOLS), "texts": list(map(json.dumps, TOOLS))}
    for name, tools in rows.items():
        table = pyarrow.Table.from_pylist([{"messages": messages, "tools": tools}])
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet")
        (record,) = Reader("pairs", Columns()).all_records(f"{tmp_path}/{name}.parquet")
        assert (record.tools, record.tool_calls) == (TOOLS, calls)
    with pytest.raises(dg.UsageError, match="row 1: the response is a tool call"):
        Reader("eval", Columns()).all_records(f"{tmp_path}/text.parquet")


def test_generate_returns_the_calls_ready_to_go_back_into_the_conversation(cli, tmp_path):
    model = write(tmp_path / "model", "diffusion_gemma", write_model, config=large(CONFIG))
    lm = dg.load(model, "float32")
    tools = [tool("now")]
    fixed = lm.tokenizer.reply("Time?", "", tool_calls=[call("", "now", zone="CET")])
    (output,) = lm.generate(["Time?"], tools=tools, fixed=[fixed], max_new_tokens=36, max_steps=1)
    assert (output.text, output.finish_reason) == ("", "stop")
    assert functions(output.tool_calls) == [{"name": "now", "arguments": {"zone": "CET"}}]
    result = {"role": "tool", "tool_call_id": output.tool_calls[0]["id"], "content": "noon"}
    messages = [CHAT[0], {"role": "assistant", "content": output.text, "tool_calls": output.tool_calls}, result]
    assert "response:now{" in lm.tokenizer.spell(lm.tokenizer.with_tools(tools).prompt(messages))

    (tmp_path / "tools.json").write_text(json.dumps(tools))
    spelt = (
        "--special_tokens",
        f"--fixed={lm.tokenizer.spell(fixed)}",
        "--gap=#",
        "--max_new_tokens=36",
        "--max_steps=1",
    )
    flags = f"--checkpoint={model}", "--dtype=float32", "--prompt=Time?", f"--tools={tmp_path}/tools.json"
    (line,) = cli.json("sample", *flags, *spelt)
    assert functions(line["tool_calls"]) == functions(output.tool_calls)
    with pytest.raises(dg.UsageError, match="tools does not apply to token ids"):
        lm.generate([[5, 6]], tools=tools)


@pytest.mark.parametrize(
    ("template", "tools", "saying"),
    [
        ("smollm2", TOOLS, "no place for tools"),
        (None, TOOLS, "no chat template with a place for tools"),
        ("qwen3_coder", TOOLS, "format that cannot be read"),
        ("llama3_1", TOOLS, "format that cannot be read"),
        ("qwen3", TOOLS[0], "tools is a list"),
        ("qwen3", TOOLS * 2, "Two tools are called 'weather'"),
        ("qwen3", [{"type": "web_search"}], "Tool 1 must be a function with a name"),
        ("qwen3", [print], "only JSON values"),
        ("qwen3", [{"name": "a", "parameters": json.loads('{"a":' * 40 + "1" + "}" * 40)}], "nested 32 deep"),
    ],
)
def test_a_template_without_tools_and_a_bad_list_are_refused(tmp_path, template, tools, saying):
    write_tokenizer(tmp_path, template=template and published_template(template))
    with pytest.raises(dg.UsageError, match=saying):
        HubTokenizer(tmp_path, STOPS).with_tools(tools)


def test_a_call_that_would_not_be_learnt_as_it_is_given_is_refused(tmp_path):
    gemma = HubTokenizer(write(tmp_path, "diffusion_gemma"), STOPS)
    with pytest.raises(dg.UsageError, match="not read back as it was given"):
        gemma.reply("a", "", tool_calls=[call("", "weather", **{"a:1,b": 2})])
    with pytest.raises(dg.UsageError, match="arguments of tool call 1 are not valid JSON"):
        gemma.reply("a", "", tool_calls=[{"name": "weather", "arguments": "{'city': 1}"}])
    with pytest.raises(dg.UsageError, match="place for tools"):
        ByteTokenizer().reply("a", "", tool_calls=CALLS)
