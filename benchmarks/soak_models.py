"""The five models that each replica of the soak test serves. They are small, so that the code around them is busy."""

from pathlib import Path
from typing import Any

from tests.support.vision import write_qwen

FEW_BLOCKS = {"max-model-len": 320, "num-gpu-blocks-override": 24}


def write_models(folder: Path, tiny: bool) -> list[dict[str, Any]]:
    """The items of `--models`. The first two have random weights, and with `tiny` so do the rest."""
    from tests.support.encoders import write_pooling_model
    from tests.support.heads import MTP
    from tests.support.whisper import write_whisper

    models = {
        "chat": MTP(folder / "chat", "qwen3.5").folder,
        "vision": write_qwen(folder / "vision"),
        "whisper": "openai/whisper-tiny",
        "embedder": "sentence-transformers/all-MiniLM-L6-v2",
        "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    }
    if tiny:
        models["whisper"] = write_whisper(folder / "whisper")
        for name, mode in (("embedder", "mean_tokens"), ("reranker", "rerank")):
            write_pooling_model(folder / name, "bert", mode)
            models[name] = folder / name
    drafter = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 3}}
    flags = {"chat": FEW_BLOCKS | drafter, "vision": FEW_BLOCKS}
    return [{"model": str(model), "served-model-name": name, **flags.get(name, {})} for name, model in models.items()]


def memory_budget(tiny: bool) -> str:
    """It holds any one of the models, but not all."""
    return "48M" if tiny else "480M"
