"""The adapter, under lm-eval's own evaluator, on tasks made here."""

import functools
import os
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax.sampling.outputs import Output
from tests.serving.support import serving
from tests.tiny_checkpoints import LLAMA_CONFIG, SPECIALS, published_template, write_model

pytestmark = pytest.mark.extended
RECORDS = [
    {"question": "0140", "choices": ["12", "4321"], "label": 1},
    {"question": "3", "choices": ["a", "1"], "label": 0},
]


@pytest.fixture(autouse=True, scope="module")
def needs_lm_eval():
    if not os.environ.get("CI"):
        pytest.importorskip("lm_eval")


def requests(*arguments):
    return [SimpleNamespace(args=one) for one in arguments]


def adapter(folder, **options):
    from diffusiongemma_jax.evaluation.harness import DiffusionGemma

    return DiffusionGemma(str(folder), dtype="float32", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a context of 64 tokens."""
    config = LLAMA_CONFIG | {"max_position_embeddings": 64, "sliding_window": None}
    specials = [*SPECIALS[:3], "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    template = published_template("qwen3")
    return write_model(tmp_path_factory.mktemp("model"), config, template=template, specials=specials)


class Theirs:
    """Scores and greedy text from `transformers`, by plain loops."""

    def __init__(self, folder):
        from tests.parity import oracle

        self.tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(folder)
        self.logits = functools.partial(oracle.ar_logits, oracle.reload(folder))

    def score(self, tokens, last):
        each = log_softmax(self.logits(tokens[:-1]), -1)[np.arange(len(tokens) - 1), tokens[1:]]
        return pytest.approx(each[-last:].sum(), rel=1e-4)

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return self.tokenizer.decode(tokens[-count:])


@pytest.mark.oracle
def test_a_long_context_is_cut_from_the_left(folder, caplog):
    ours = adapter(folder)
    theirs = Theirs(folder)
    text = " ".join(map(str, range(40)))
    tokens = theirs.tokenizer.encode(text)
    (long, _), _ = ours.loglikelihood(requests((text[:-3], text[-3:]), ("a", "b")))
    assert long == theirs.score(tokens[-65:], 3)  # The last token is never read.
    assert "1 of 2 contexts do not fit" in caplog.text
    windows = theirs.score(tokens[:65], 64).expected + theirs.score(tokens[-65:], len(tokens) - 65).expected
    assert ours.loglikelihood_rolling(requests((text,))) == pytest.approx([windows], rel=1e-4)
    assert ours.generate_until(requests((text, {"max_tokens": 6}))) == [theirs.greedy(tokens[-58:], 6)]
    with pytest.raises(dg.UsageError, match="continuation of 109 tokens"):
        ours.loglikelihood(requests(("a", text)))


@pytest.mark.oracle
def test_a_gen_prefix_is_continued_as_transformers_continues_a_message(folder):
    ours = adapter(folder)
    theirs = Theirs(folder)
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It is"}]
    context = ours.apply_chat_template(chat, add_generation_prompt=False)
    tokens = theirs.tokenizer.apply_chat_template(chat, continue_final_message=True, return_dict=False)
    assert ours.generate_until(requests((context, {"max_gen_toks": 6}))) == [theirs.greedy(tokens, 6)]
    ((score, _),) = ours.loglikelihood(requests((context, " four")))
    assert score == theirs.score(tokens + theirs.tokenizer.encode(" four", add_special_tokens=False), 5)


def test_until_sees_special_tokens_but_not_the_thought(folder, monkeypatch):
    ours = adapter(folder)
    tokens = ours.lm.tokenizer.with_special_tokens(True).document("<think>a.b</think>c<pad>d<|im_start|>e.f").tolist()
    output = Output(ours.lm.tokenizer.decode(tokens), tokens, [], 0, "length", "a.b", 0)
    monkeypatch.setattr(dg.LanguageModel, "generate", lambda self, prompts, **options: [output] * len(prompts))
    asked = requests(*(("?", {"until": until}) for until in ("<|im_start|>", ["d<|im_"], ["."], [])))
    assert ours.generate_until(asked) == ["cd", "c", "cde", "cde.f"]


def test_an_answer_is_scored_after_the_empty_thought_and_stays_text(tmp_path):
    model = adapter(write_model(tmp_path, template=published_template("diffusion_gemma")))
    tokenizer = model.lm.tokenizer
    pair = model._pair(model.apply_chat_template([{"role": "user", "content": "<eos>?"}]), " B<turn|>")
    assert tokenizer.spell(pair.prompt).endswith("<eos>?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
    assert 1 not in pair.prompt and [tokenizer.spell([token]) for token in pair.reply] == list(" B<turn|>")


def test_generation_and_likelihood_tasks(tiny_run):
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask

    import diffusiongemma_jax.evaluation.harness

    def task(name, **keys):
        data = {"test": datasets.Dataset.from_list(RECORDS)}
        common = {
            "task": name,
            "custom_dataset": lambda **_: data,
            "test_split": "test",
            "doc_to_text": "{{question}}=",
        }
        return ConfigurableTask(config=common | {"output_type": name, "doc_to_target": "{{choices[1]}}"} | keys)

    tasks = [
        task("generate_until", generation_kwargs={"until": ["3"], "max_gen_toks": 9}),
        task("multiple_choice", doc_to_choice="choices", doc_to_target="label"),
        task("loglikelihood_rolling"),
    ]
    arguments = f"checkpoint={tiny_run},max_steps=2"
    samples = lm_eval.simple_evaluate("diffusiongemma", arguments, tasks, bootstrap_iters=0, torch_random_seed=None)[
        "samples"
    ]

    lm = dg.load(tiny_run)
    ids = lm.tokenizer.for_plain_text(True).prompt

    def log_probability(context, continuation):
        tokens = ids(context + continuation)
        each = log_softmax(lm.encoder_logits(tokens), -1)[np.arange(len(tokens) - 1), tokens[1:]]
        return each[-len(continuation) :].sum()

    outputs = lm.generate([ids("0140="), ids("3=")], max_steps=2, max_new_tokens=9)
    assert [one["resps"][0][0] for one in samples["generate_until"]] == [one.text.split("3")[0] for one in outputs]
    scores = [response[0][0] for response in samples["multiple_choice"][0]["resps"]]
    assert scores == pytest.approx([log_probability("0140=", " 12"), log_probability("0140=", " 4321")], rel=1e-4)
    assert samples["loglikelihood_rolling"][0]["resps"][0][0] == pytest.approx(log_probability("", "4321"), rel=1e-4)

    thinking = diffusiongemma_jax.evaluation.harness.DiffusionGemma(str(tiny_run), think=True, max_steps=2)
    asked = thinking.apply_chat_template([{"role": "user", "content": "0140"}])
    (reply,) = thinking.generate_until([SimpleNamespace(args=(asked, {"max_gen_toks": 9}))])
    assert reply == lm.generate(["0140"], think=True, max_steps=2, max_new_tokens=9)[0].text
    assert lm.tokenizer.THINK in thinking._ids(asked)


def test_lm_evals_openai_clients_score_through_the_server_as_the_adapter_does(folder):
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask

    def replies(model, arguments=None, kinds=("generate_until", "multiple_choice"), **options):
        data = {"test": datasets.Dataset.from_list(RECORDS)}
        common = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "{{question}}="}
        keys = {
            "generate_until": {"doc_to_target": "a", "generation_kwargs": {"until": ["3"], "max_gen_toks": 9}},
            "multiple_choice": {"doc_to_target": "label", "doc_to_choice": "choices"},
        }
        tasks = [ConfigurableTask(config=common | {"task": kind, "output_type": kind} | keys[kind]) for kind in kinds]
        results = lm_eval.simple_evaluate(model, arguments, tasks, bootstrap_iters=0, torch_random_seed=None, **options)
        return [[one for sample in results["samples"][kind] for (one,) in sample["resps"]] for kind in kinds]

    ours = adapter(folder)
    texts, scores = replies(ours)
    with serving(ours.lm, batch_size=1) as url:
        arguments = {"model": "tiny", "max_retries": 1, "tokenizer": str(folder), "add_bos_token": True}
        served = replies("local-completions", arguments | {"base_url": f"{url}/completions"})
        arguments = {"model": "tiny", "max_retries": 1, "base_url": f"{url}/chat/completions"}
        (chats,) = replies("local-chat-completions", arguments, ["generate_until"], apply_chat_template=True)
    assert served == [texts, [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in scores]]
    expected = ours.lm.generate([f"{record['question']}=" for record in RECORDS], max_new_tokens=9, stop_strings=["3"])
    assert chats == [output.text for output in expected]
