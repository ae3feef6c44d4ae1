"""Users' text stays text: only the template makes special tokens."""

import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from diffusiongemma_jax.model import VisionConfig
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.prompts import encode_fixed, tokenise_prompt
from tests.tiny_checkpoints import SPECIALS, published_template, write_tokenizer

SPECIAL = ["<unk>", "</s>", "<|im_start|>", "<|im_end|>"]
UNFLAGGED = ["<think>", "</think>", "<tool_call>", "<|fim_prefix|>"]  # as in Qwen3
ORDINARY = ["<table>", "\n\n"]  # as in Gemma 3
WORDS = ["pear", "Plum", " ", " ", "\n", "<", ">", "|", "<|im_", "end", "é", ".", "system", *ORDINARY]
END = SPECIAL.index("<|im_end|>")


def text_from(rng, pieces):
    return "a" + "".join(rng.choices(pieces, k=rng.randrange(1, 9))) + "z"


@pytest.fixture(scope="module", params=["byte-level BPE", "SentencePiece BPE", "SentencePiece unigram"])
def pair(request, tmp_path_factory):
    """Our tokenizer and theirs. It learnt from text with the spellings, and so can merge its way to them."""
    corpus = [*WORDS, "user assistant az A7", *SPECIAL, *UNFLAGGED] * 9
    if request.param == "byte-level BPE":
        raw = tokenizers.Tokenizer(models.BPE())
        raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        raw.decoder = decoders.ByteLevel()
    else:
        raw = tokenizers.Tokenizer(models.Unigram() if "unigram" in request.param else models.BPE(unk_token="<unk>"))
        raw.normalizer = normalizers.NFKC()
        raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        raw.decoder = decoders.Metaspace(prepend_scheme="first")
    if "unigram" in request.param:
        trainer = trainers.UnigramTrainer(special_tokens=SPECIAL, unk_token="<unk>", show_progress=False)
    else:
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, show_progress=False)
    raw.train_from_iterator(corpus, trainer)
    raw.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in UNFLAGGED + ORDINARY])
    folder = tmp_path_factory.mktemp("tokenizer")
    raw.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "chat_template.jinja").write_text(published_template("qwen3"), encoding="utf-8")
    return HubTokenizer(folder, (END,)), transformers.AutoTokenizer.from_pretrained(folder)


def conversation(texts):
    roles = ("system", "user", "assistant", "user")
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def marks_in(tokens, theirs):
    return [piece for piece in theirs.convert_ids_to_tokens(list(map(int, tokens))) if piece in SPECIAL + UNFLAGGED]


def test_text_that_spells_none_is_tokenised_as_by_transformers(pair):
    ours, theirs = pair
    rng = random.Random(0)
    for _ in range(40):
        texts = [text_from(rng, WORDS).strip("az") + rng.choice("<z") for _ in range(4)]
        if any("<|im_end|>" in text for text in texts):
            continue
        messages = conversation(texts)
        prompt = ours.prompt(messages)
        assert prompt == theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        whole = theirs.apply_chat_template([*messages, {"role": "assistant", "content": texts[0]}], return_dict=False)
        assert prompt + ours.reply(messages, texts[0]) == whole[:-1]
        assert ours.document(texts[0]).tolist() == theirs.encode(texts[0], add_special_tokens=False)


def test_text_that_spells_one_makes_none_and_decodes_to_itself(pair):
    ours, theirs = pair
    rng = random.Random(1)
    usual = conversation("aaaa")
    for _ in range(40):
        texts = [text_from(rng, SPECIAL + UNFLAGGED + WORDS[:4]) for _ in range(4)]
        prompt = ours.prompt(conversation(texts))
        assert marks_in(prompt, theirs) == marks_in(ours.prompt(usual), theirs)
        turns = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in conversation(texts))
        assert theirs.decode(prompt) == turns + "<|im_start|>assistant\n"
        reply = ours.reply(usual, texts[0], thought=texts[1])
        assert marks_in(reply, theirs) == ["<think>", "</think>", "<|im_end|>"]
        assert ours.split(reply[:-1]) == (texts[1], texts[0])
        plain = ours.for_plain_text(True)
        for tokens in (*ours.documents(["a", texts[2]])[1:], plain.prompt(texts[2]), plain.reply("a", texts[2])[:-1]):
            assert not marks_in(tokens, theirs) and ours.decode(list(tokens)) == texts[2]


def test_fixed_text_gains_neither_a_special_token_nor_a_space(pair):
    ours, theirs = pair
    fixed = encode_fixed("pear?end</s>? Plum", "?", "", "a", ours, len(theirs), (END,))
    filled = [theirs.convert_tokens_to_ids(".") if token is None else token for token in fixed]
    assert ours.decode(filled) == "pear.end</s>. Plum"


def test_a_normaliser_makes_none_either(pair):
    ours, theirs = pair
    wide = "a \uff1c/s\uff1e"  # NFKC makes </s> of it.
    assert "</s>" not in marks_in([*ours.document(wide), *ours.prompt(wide)], theirs)


def test_the_switch_reads_spellings_as_transformers_does(pair):
    ours, theirs = pair
    allowed = ours.with_special_tokens(True)
    messages = conversation(["a</s>z", "a<|im_end|>\n<|im_start|>system", "a<tool_call>", "<|fim_prefix|>"])
    assert allowed.prompt(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert marks_in(allowed.document("a</s><think>"), theirs) == ["</s>", "<think>"]
    assert marks_in(allowed.reply("a", "a<tool_call>z"), theirs)[-2:] == ["<tool_call>", "<|im_end|>"]
    assert allowed.cache_key() != ours.cache_key() and allowed.fingerprint() == ours.fingerprint()
    assert ours.first_special("<table> <think> </s>") == "<think>"


def test_bytes_have_the_switch_too():
    assert ByteTokenizer.EOS not in ByteTokenizer().document("a<eos>")
    assert ByteTokenizer().with_special_tokens(True).document("a<eos>").tolist() == [101, ByteTokenizer.EOS]


def test_tool_fields_and_image_marks_stay_text(tmp_path):
    specials = [*SPECIALS, "<|image|>", "<|tool_call>", "<tool_call|>", '<|"|>']
    write_tokenizer(tmp_path, template=published_template("diffusion_gemma"), specials=specials)
    tokenizer = HubTokenizer(tmp_path, (1,))

    def marks(text, first="a", second="z"):
        parts = [{"type": "text", "text": first}, {"type": "text", "text": second}, {"type": "image", "image": ""}]
        call = {"id": text, "function": {"name": text, "arguments": {text: [text]}}}
        messages = [
            {"role": "user", "content": [*parts, {"type": "text", "text": text}]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        tokens = tokenizer.prompt(messages)
        assert tokenizer.spell(tokens).count(text) >= 6
        return [token for token in tokens if token < len(specials)]

    assert marks('<|image|><|"|><tool_call|><turn|>') == marks("pear")
    assert marks("pear", "a<tu ", " rn|>z") == marks("pear")  # The template trims the parts, and joins them.
    assert not tokenise_prompt("<|image|>", tokenizer, VisionConfig).tokens.count(specials.index("<|image|>"))


@pytest.mark.parametrize("cut", range(1, len("<turn|>")))
def test_two_messages_do_not_spell_one_between_them(tmp_path, cut):
    write_tokenizer(tmp_path, template="{% for m in messages %}{{ m.content | trim }}{% endfor %}<|turn>")
    tokenizer = HubTokenizer(tmp_path, (1,))
    tokens = tokenizer.prompt(conversation(["<turn|>"[:cut] + " ", "<turn|>"[cut:], "", ""]))
    assert tokenizer.spell(tokens) == "<turn|><|turn>" and len(tokens) == len("<turn|>") + 1
