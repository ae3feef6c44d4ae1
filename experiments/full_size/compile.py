"""Compiles the full-size jobs, and reads what their programs do with experts. Run again, it does only what is missing.

python experiments/full_size/compile.py FOLDER [--jobs sampler ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from diffusiongemma_jax.profiling import hlo

SAMPLER = ["--config=diffusiongemma_26b_sudoku_lora", "--job=sample"]
QLORA = ["--config=diffusiongemma_26b_sudoku_lora", "--config.lora.quantize=int4"]
JOBS = {
    "sampler": [*SAMPLER, "--hardware=h100:1"],
    "long_sampler": [*SAMPLER, "--hardware=h100:1", "--prompt_tokens=261120"],
    "int8_sampler": [*SAMPLER, "--hardware=h100:1", "--quantize=int8"],
    "lora_sampler": [*SAMPLER, "--hardware=h100:1", "--adapters"],
    "rtx4090_sampler": [*SAMPLER, "--hardware=rtx4090:1", "--quantize=int4"],
    "rtx4090_qlora": [*QLORA, "--hardware=rtx4090:1"],
    "rtx4090_small_qlora": [*QLORA, "--hardware=rtx4090:1", '--config.lora.targets=["attention", "mlp"]'],
    "lora": ["--config=diffusiongemma_26b_sudoku_lora", "--hardware=h100:1"],
    "sft": ["--config=gemma4_26b_sft", "--hardware=h100:8"],
    "sdrl_lora": ["--config=diffusiongemma_26b_sdrl", "--hardware=h100:8"],
    "sdrl": ["--config=diffusiongemma_26b_sdrl", "--hardware=h100:16", "--config.lora.rank=0"],
    "tpu_sampler": [*SAMPLER, "--hardware=v6e:4"],
    "tpu_sft": ["--config=gemma4_26b_sft", "--hardware=v6e:32", "--config.train.batch_size=32"],
}


def result(job: str, folder: Path) -> dict[str, Any]:
    if not (saved := folder / "plan.json").exists():
        command = [sys.executable, "-m", "diffusiongemma_jax", "plan", *JOBS[job], "--json", f"--hlo={folder}"]
        saved.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    plan = json.loads(saved.read_text())
    for name, program in plan["programs"].items():
        if (path := folder / f"{name.replace(' ', '_')}.hlo").exists():
            text = path.read_text()
            program["largest_expert_array"] = hlo.largest_array(text, "experts")
            program["largest_expert_floats"] = hlo.largest_array(text, "experts", floats=True)
            program["hopper_kernels"] = text.count('custom_call_target="mosaic_gpu')
    return {"name": job, "command": " ".join(JOBS[job]), **plan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    for job in options.jobs:
        print(json.dumps(result(job, options.folder / job)), flush=True)


if __name__ == "__main__":
    main()
