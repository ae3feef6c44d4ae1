"""`classify` beside plain loops over `encoder_logits` and `decoder_logits`."""

import dataclasses

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax.sampling.classification import from_marginals
from diffusiongemma_jax.text.labels import Labels
from tests.sampling.test_constraints import PLAIN, SHIFTED, untrained

PROMPTS = ["Another prompt", "Hm?"]
LABELS = ["ab", "a", "ac", "d"]
MASK = 1


def replies(lm, template):
    return [lm.tokenizer.reply("", template.replace("{}", label)) for label in LABELS]


def test_ar_mode_gives_the_labels_exact_likelihoods():
    lm = untrained()
    expected = []
    for prompt in map(lm.tokenizer.prompt, PROMPTS):
        scores = [log_softmax(lm.encoder_logits(prompt + one)[len(prompt) - 1 :], 1) for one in replies(lm, "<{}>")]
        pairs = zip(scores, replies(lm, "<{}>"), strict=True)
        expected.append(softmax([score[range(len(reply)), reply].sum() for score, reply in pairs]))
    np.testing.assert_allclose(lm.classify(PROMPTS, LABELS, template="<{}>", mode="ar"), expected, 2e-3)


@pytest.mark.parametrize("config", [PLAIN, pytest.param(SHIFTED, marks=pytest.mark.extended)])
def test_diffusion_mode_reads_one_step_over_the_pinned_template(config):
    lm = untrained(config)
    mask = config.vocab_size if config.shifted else MASK
    masked = dataclasses.replace(lm.sampler_defaults, corruption="masked", corruption_args={"mask_token": mask})
    lm = dataclasses.replace(lm, sampler_defaults=masked)
    opening = lm.tokenizer.document("The label").tolist()
    a, b, c, d = lm.tokenizer.document("abcd")
    found = lm.classify(PROMPTS, LABELS, template="The label{}")
    for prompt, row in zip(map(lm.tokenizer.prompt, PROMPTS), found, strict=True):
        if config.shifted:
            first, second = lm.decoder_logits(prompt + opening, [mask] * 2)
        else:  # The template's first seven tokens fill a canvas, and its other two are pinned in the next.
            first, second = lm.decoder_logits(prompt + opening[:7], opening[7:] + [mask] * 5)[2:4]
        starts = softmax(np.asarray(first)[[a, d]])
        ends = softmax(np.asarray(second)[[b, lm.tokenizer.EOS, c]])
        np.testing.assert_allclose(row, [*(starts[0] * ends), starts[1]], 2e-3)


def test_exact_marginals_give_back_the_distribution_whatever_the_labels_lengths():
    labels = Labels([], [[1, 2, 3, 4], [1, 2, 5], [1, 6], [7, 8, 9, 10, 11]])
    truth = np.random.default_rng(0).dirichlet(np.ones(4), 5)

    def marginal(depth, token):
        return truth[:, [tokens[depth : depth + 1] == [token] for tokens in labels.tokens]].sum(1)

    log_probs = [np.log([marginal(*pair) for pair in enumerate(tokens)]).T for tokens in labels.tokens]
    np.testing.assert_allclose(np.exp(from_marginals(labels, log_probs)), truth)


@pytest.mark.parametrize(
    ("labels", "options", "saying"),
    [
        ("ab", {}, "labels is a list"),
        (["a"], {}, "at least 2"),
        (np.array(["a", "b", "a"]), {}, "'a' is given twice"),
        ([[5], [5, 6]], {}, "cannot be told apart"),
        ([0, 1], {}, "must be text"),
        (["ab", "ac", "d"], {"template": "123456{}"}, "after the template's 6"),
        (["a", "b" * 300], {}, "Prompt 1 is too long.*a label's 301"),
        (["a", " "], {}, "Label 2 is empty"),
        (["a", "b"], {"template": "Label:"}, "must have {} once"),
        (["a", "b"], {"mode": "hybrid"}, "diffusion or ar"),
        (["a", "b" * 8 + "c", "b" * 8 + "d"], {}, "takes 9 tokens"),
    ],
)
def test_bad_labels_are_refused(labels, options, saying):
    with pytest.raises(dg.UsageError, match=saying):
        untrained().classify(["?"], labels, **options)


@pytest.mark.extended
def test_the_command_prints_what_the_method_gives(cli, tiny_run, tmp_path):
    (tmp_path / "labels.txt").write_text("\ufeff12, 3\r\n\r\n4\r\n")
    flags = f"--checkpoint={tiny_run}", "--prompt=0140"
    (line,) = cli.json("classify", *flags, f"--labels={tmp_path}/labels.txt")
    assert cli.json("classify", *flags, "--label=12, 3", "--label=4") == [line]
    (expected,) = dg.load(tiny_run).classify(["0140"], ["12, 3", "4"])
    assert line["probabilities"] == pytest.approx({"12, 3": expected[0], "4": expected[1]})
    assert line["label"] == ["12, 3", "4"][expected.argmax()]
