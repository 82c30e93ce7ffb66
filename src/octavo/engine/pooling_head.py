"""Runs `Program.head`, the few small layers that follow pooling, on one text's vector at a time and in float32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from octavo.core.batch import Floats
from octavo.core.errors import StartupError
from octavo.loader.weights import Tensor, WeightSource
from octavo.models.program import Activation, LayerNorm, Linear, Op, Weight
from octavo.text.tokenizer import Tokenizer

Layer = Callable[[Floats], Floats]
Head = Sequence[Layer]

_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[Activation, Layer] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True, slots=True)
class _Linear:
    matrix: Floats
    bias: Floats

    def __call__(self, x: Floats) -> Floats:
        # Not BLAS, whose threads would compete with the engine's.
        y: Floats = np.einsum("oi,i->o", self.matrix, x) + self.bias
        return y


@dataclass(frozen=True, slots=True)
class _LayerNorm:
    weight: Floats
    bias: Floats
    eps: float

    def __call__(self, x: Floats) -> Floats:
        y: Floats = (x - x.mean()) / np.sqrt(x.var() + self.eps) * self.weight + self.bias
        return y


def load_head(ops: Sequence[Op], weights: WeightSource, tokenizer: Tokenizer, answer_tokens: Sequence[str]) -> Head:
    """With `answer_tokens`, the one op is the LM head."""

    def read(weight: Weight) -> Floats:
        return weights.read(weight.name, weight.shape).to_float32()

    layers: list[Layer] = []
    for op in ops:
        zeros = np.zeros(op.out.width, np.float32)
        if isinstance(op, LayerNorm):
            layers.append(_LayerNorm(read(op.weight), read(op.bias) if op.bias else zeros, op.eps))
            continue
        assert isinstance(op, Linear)
        [weight] = op.weights
        if answer_tokens:
            return [_logit_difference(weights.read(weight.name, weight.shape), tokenizer, answer_tokens)]
        layer = _Linear(read(weight), read(op.biases[0]) if op.biases else zeros)
        if layers and isinstance(earlier := layers[-1], _Linear):  # two in a row are one, which is faster
            layers[-1] = _Linear(layer.matrix @ earlier.matrix, layer(earlier.bias))
        else:
            layers.append(layer)
        if op.activation:
            layers.append(_ACTIVATIONS[op.activation])
    return layers


def _logit_difference(lm_head: Tensor, tokenizer: Tokenizer, tokens: Sequence[str]) -> Layer:
    ids = [tokenizer.backend.token_to_id(token) for token in tokens]
    if not all(id is not None and id < len(lm_head.data) for id in ids):
        raise StartupError(f"the model lacks one of the tokens {list(tokens)}: correct classifier_from_token")
    no, yes = Tensor(lm_head.data[np.array(ids)], lm_head.dtype).to_float32()
    return _Linear((yes - no)[None], np.zeros(1, np.float32))
