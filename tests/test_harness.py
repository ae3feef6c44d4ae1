"""The adapter, under lm-eval's own evaluator, on tasks made here."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax

import diffusiongemma_jax as dg

pytestmark = pytest.mark.extended
RECORDS = [
    {"question": "0140", "choices": ["12", "4321"], "label": 1},
    {"question": "3", "choices": ["a", "1"], "label": 0},
]


def test_generation_and_likelihood_tasks(tiny_run):
    if not os.environ.get("CI"):
        pytest.importorskip("lm_eval")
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
