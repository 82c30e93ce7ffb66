"""The time from `octavo serve` to the first token, at the first start and at later ones, which find the weight cache.

The weight cache is a new folder among the system's temporary files, unless --cache-dir names one to keep.
"""

import argparse
import asyncio
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import cpu_seconds, make_parser, print_table, serve
from octavo.loader.config import read_config
from octavo.loader.hub import resolve_model
from octavo.models import build_program

_GROUP = 128
_QWEN_7B = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm"},
}


def write_random_awq(folder: Path, tokenizer_model: str) -> None:
    """A checkpoint with the shapes of Qwen2.5-7B-Instruct-AWQ, and a shard for each module."""
    shutil.copytree(
        resolve_model(tokenizer_model, weights=False), folder, ignore=shutil.ignore_patterns("*.safetensors*")
    )
    (folder / "config.json").write_text(json.dumps(_QWEN_7B))
    random, shards = np.random.default_rng(0), dict[str, dict[str, Any]]()

    def words(*shape: int) -> Any:
        return random.integers(2**32, size=shape, dtype=np.uint32).view(np.int32)

    for name, shape in build_program(read_config(folder)).shapes.items():
        shard = shards.setdefault("-".join(name.split(".")[:3]), {})
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), shape
            shard[f"{module}.qweight"] = words(inputs, outputs // 8)
            shard[f"{module}.qzeros"] = words(inputs // _GROUP, outputs // 8)
            shard[f"{module}.scales"] = np.full((inputs // _GROUP, outputs), 0.1 * inputs**-0.5, np.float16)
        else:
            shard[name] = (random.random(shape, np.float32) - 0.5).astype(np.float16)
    for name, tensors in shards.items():
        save_file(tensors, folder / f"{name}.safetensors")


async def start(model: str, flags: list[str], pause: float) -> dict[str, float]:
    await asyncio.sleep(pause)
    async with serve(model, flags) as server:
        ready = time.perf_counter()
        reply = await server.chat("Hello!", 1, ignore_eos=True)
        return {
            "Ready (s)": ready - server.launched,
            "First token (s)": ready + reply.first_token_seconds - server.launched,
            "CPU time (s)": cpu_seconds(server.pid),
        }


async def main(args: argparse.Namespace, flags: list[str]) -> None:
    if args.random_awq and not args.random_awq.exists():
        write_random_awq(args.random_awq, args.model)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OCTAVO_CACHE_DIR"] = args.cache_dir or folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is not compiled at each start
        model = str(args.random_awq or args.model)
        first, *later = [await start(model, flags, args.pause) for _ in range(1 + args.rounds)]
    typical = {key: median(each[key] for each in later) for key in first}
    print_table([{"Start": "First", **first}, {"Start": "Later (median)", **typical}])


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--cache-dir", help="keep the weight cache in this folder")
    parser.add_argument(
        "--pause",
        type=float,
        default=0,
        metavar="SECONDS",
        help="wait before each start. A virtual machine may give free memory to its host, and be slow to get it back",
    )
    parser.add_argument(
        "--random-awq",
        type=Path,
        metavar="FOLDER",
        help="start a 7B AWQ checkpoint with random weights (5.6 GB), which is written there if the folder is missing",
    )
    asyncio.run(main(*parser.parse_known_args()))
