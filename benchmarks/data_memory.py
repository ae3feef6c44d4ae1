"""Peak memory of tokenising a JSONL or Parquet file and drawing batches from it, for files of growing size.

    python benchmarks/data_memory.py

Each measurement is a process of its own, with the byte tokenizer. A Parquet file is written as one row group.
"""

import itertools
import json
import multiprocessing
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

MEGABYTES, RECORD_BYTES = (50, 500), 2000


def write(path: Path, megabytes: int) -> None:
    import pyarrow.parquet

    texts = (
        random.Random(seed).randbytes(RECORD_BYTES // 2).hex() for seed in range(megabytes * 10**6 // RECORD_BYTES)
    )
    records = ({"prompt": text[:500], "response": text[500:]} for text in texts)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    else:
        with path.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)


def peak_megabytes(path: Path) -> int:
    from diffusiongemma_jax.core.settings import DataSettings
    from diffusiongemma_jax.data.datasets import DatasetBuilder
    from diffusiongemma_jax.data.pipeline import batches
    from diffusiongemma_jax.model import ModelConfig
    from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer

    settings = DataSettings(str(path), max_canvases=0, cache=str(path.parent))
    dataset = DatasetBuilder(settings, ByteTokenizer(), ModelConfig(), heldout_count=128, seed=0).build()
    for _ in itertools.islice(batches(dataset, batch_size=32, seed=0), 100):
        pass
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # Linux only
    return int(kilobytes) * 1024 // 10**6


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    for extension, megabytes in itertools.product(("jsonl", "parquet"), MEGABYTES):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"data.{extension}"
            in_new_process(write, path, megabytes)
            peak = in_new_process(peak_megabytes, path)
        print(json.dumps({"format": extension, "text_megabytes": megabytes, "peak_megabytes": peak}), flush=True)
