"""Memory against the prompt's length, for the default small model with random weights. Each length is a process."""

import json
import resource
import subprocess
import sys
from typing import Any

LENGTHS = (3000, 8192, 16_384, 32_768)
NEW_TOKENS = 32


def measure(length: int) -> dict[str, float]:
    import jax

    from diffusiongemma_jax import LanguageModel, sampling
    from diffusiongemma_jax.model import ModelConfig, Transformer, init_params
    from diffusiongemma_jax.sampling.generation import bucket, capacity_for

    model = Transformer(ModelConfig(max_context=65_536))
    lm, prompt = LanguageModel(model, init_params(model, jax.random.key(0))), [4 + n % 251 for n in range(length)]
    (output,), timing = lm.generate_timed([prompt], max_new_tokens=NEW_TOKENS, max_steps=4)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    capacity = capacity_for(model.config, bucket(length), NEW_TOKENS)
    state = sampling.init(model, sampling.Requests.of([prompt], NEW_TOKENS, capacity=capacity))
    memory: Any = sampling.prefill.lower(model, lm.params, sampling.Diffusion(), state).compile().memory_analysis()
    return {
        "prompt_tokens": length,
        "new_tokens": len(output.tokens),
        "state_mb": sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6,
        "prefill_temporaries_mb": memory.temp_size_in_bytes / 1e6,
        "process_peak_mb": peak / 1e6,
        "prefill_seconds": timing.prefill_seconds,
    }


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        for length in LENGTHS:
            subprocess.run([sys.executable, __file__, str(length)], check=True)
