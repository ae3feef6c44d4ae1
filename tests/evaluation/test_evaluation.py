import pytest
from scipy import stats

from diffusiongemma_jax import Output
from diffusiongemma_jax.evaluation.intervals import wilson_interval
from diffusiongemma_jax.evaluation.scores import speed
from diffusiongemma_jax.sampling.outputs import Timing
from diffusiongemma_jax.sampling.statistics import has_loop, summarise


@pytest.mark.parametrize(("successes", "trials"), [(0, 7), (3, 10), (497, 512), (9, 9)])
def test_the_interval_equals_scipys(successes, trials):
    assert wilson_interval(successes, trials) == pytest.approx(
        stats.binomtest(successes, trials).proportion_ci(method="wilson")
    )


def test_metrics_by_hand():
    outputs = [Output("", list(range(10)), [6, 2], 9, "stop"), Output("", [5] * 40, [2] * 5, 14, "length")]
    assert summarise(outputs, canvas_length=8) == pytest.approx(
        {
            "effective_steps": ((6 * 8 + 2 * 2) / 10 + 2) / 2,
            "tokens_per_forward": 50 / 23,
            "mean_tokens": 25,
            "loop_rate": 0.5,
        }
    )


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        ([1] * 32, True),
        ([1] * 31, False),
        ([99, *list(range(10)) * 4, 98], True),
        (list(range(20)) * 3, False),
        ([], False),
    ],
)
def test_loops(tokens, loops):
    assert has_loop(tokens) == loops


def test_throughput_counts_reply_tokens_and_decoding_time_alone():
    scores = speed([Output("", [4, 5, 1], [2], 2, "stop")] * 2, Timing(100, 10, 2), canvas_length=8)
    assert (scores["tokens_per_second"], scores["tokens_per_forward"]) == (3, 1.5)
