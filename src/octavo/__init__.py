"""octavo: a fast LLM serving engine behind vLLM's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from octavo.engine.async_llm import AsyncLLM
    from octavo.engine.async_llm_engine import AsyncLLMEngine
    from octavo.engine.inputs import TextPrompt, TokensPrompt
    from octavo.engine.llm import LLM
    from octavo.engine.llm_engine import LLMEngine
    from octavo.engine.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from octavo.engine.pooling import PoolingParams
    from octavo.engine.sampling_params import RequestOutputKind, SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# Imported on first use, so that the command line and the kernels pay only for what they need.
_MODULES = {
    "LLM": "llm",
    "AsyncEngineArgs": "arg_utils",
    "AsyncLLM": "async_llm",
    "AsyncLLMEngine": "async_llm_engine",
    "CompletionOutput": "outputs",
    "EngineArgs": "arg_utils",
    "LLMEngine": "llm_engine",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "RequestOutputKind": "sampling_params",
    "SamplingParams": "sampling_params",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "ClassificationOutput": "outputs",
    "ClassificationRequestOutput": "outputs",
    "PoolingOutput": "outputs",
    "PoolingRequestOutput": "outputs",
    "PoolingParams": "pooling",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(import_module(f"octavo.engine.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
