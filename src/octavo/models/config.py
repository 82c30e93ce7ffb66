"""What the engine needs from config.json, and a parser for the keys that most families share with Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from octavo.core.batch import PoolingType
from octavo.core.errors import StartupError
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Encoder
from octavo.models.program import Activation, AttentionHeads, Routing, StateHeads
from octavo.models.rope import LAYER_TYPES, RopeConfig, read_rope

TensorType = Literal["float32", "float16", "bfloat16"]
PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]  # as in vLLM

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_LAYER_TYPE_ALIASES = {"attention": "full_attention", "mamba": "linear_attention"}  # from Transformers 4
# Flags that change the arithmetic, each with the only supported value.
_REQUIRED_FLAGS = {
    "mlp_bias": False,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
MAX_LAYERS = 4096
MAX_HEADS = 1024
MAX_HEAD_SIZE = 576
_MAX_STATE_HEAD_SIZE = 512
_MAX_CONV_TAPS = 8
_MAX_EXPERTS = 1024
_MAX_TOTAL_EXPERTS = 1 << 17  # in all layers; real models have under half as many


@dataclass(frozen=True, slots=True)
class MoEConfig:
    num_experts: int
    intermediate_size: int  # of one expert
    routing: Routing
    shared_size: int = 0  # the intermediate size of the shared expert, if there is one


@dataclass(frozen=True, slots=True)
class LayerConfig:
    type: str  # as in Transformers' `layer_types`
    rope: RopeConfig | None  # None if positions are learned, or not encoded at all
    sliding_window: int | None
    moe: MoEConfig | None


@dataclass(frozen=True, slots=True)
class DenseModule:
    """A linear layer that sentence-transformers applies to the pooled vector."""

    folder: str  # its weights are named FOLDER.linear.weight and FOLDER.linear.bias
    width: int
    bias: bool
    activation: Activation | None


@dataclass(frozen=True, slots=True)
class PoolingConfig:
    """How an embedding model or a classifier turns hidden states into its result."""

    type: PoolingType
    # Whether, by default, an embedding is normalized, and a classifier's logits become probabilities.
    use_activation: bool = True
    lower_case: bool = False
    context: int | None = None  # sentence-transformers' max_seq_length
    # For embeddings.
    dense: tuple[DenseModule, ...] = ()
    prompts: tuple[tuple[str, str], ...] = ()  # prefixes that a request can choose, each after its name
    dimensions: int | None = None  # the default for requests that give none
    chunked: bool = False  # whether a text longer than the context is embedded in chunks, or rejected
    max_embed_len: int | None = None  # the token limit for a text that is embedded in chunks
    # For classifiers.
    labels: tuple[str, ...] = ()
    problem_type: str | None = None  # as in Transformers
    answer_tokens: tuple[str, ...] = ()  # if set, the one logit is the LM head's for the second, minus the first's
    qwen3_prompt: bool = False  # whether a pair of texts goes into Qwen3-Reranker's prompt

    @property
    def task(self) -> PoolingTask:
        if self.type == "all":
            return "token_classify" if self.labels else "token_embed"
        return "classify" if self.labels else "embed"

    @property
    def reranks(self) -> bool:
        """A reranker is a classifier with one label, for a pair of texts."""
        return self.task == "classify" and len(self.labels) == 1

    def width(self, hidden_size: int) -> int:
        """How many values the result has, for a text or for a token."""
        return len(self.labels) or (self.dense[-1].width if self.dense else hidden_size)

    def __str__(self) -> str:
        if self.reranks:
            return "a score for each pair of texts" + (", in Qwen3-Reranker's prompt" if self.qwen3_prompt else "")
        if self.labels:
            return f"scores of {len(self.labels)} labels for each {'token' if self.type == 'all' else 'text'}"
        source = {"mean": "the mean of all tokens", "all": "each token"}.get(self.type, f"the {self.type} token")
        return f"embeddings from {source}, normalized" if self.use_activation else f"embeddings from {source}"


@dataclass(frozen=True, slots=True)
class QuantizationConfig:
    method: Literal["awq", "gptq", "compressed-tensors", "fp8", "modelopt", "mxfp4", "gguf"]
    group: int = 128  # the declared group size, or 0 for one group per output channel
    zero_offset: int = 0  # GPTQ v1 stores each zero point minus one


@dataclass(frozen=True)
class ModelConfig:
    """A family with more keys subclasses this, as `bert.py` does."""

    vocab_size: int
    context: int  # the longest sequence that the model supports
    learned_positions: int  # rows of the position embedding; 0 with RoPE
    hidden_size: int
    intermediate_size: int
    heads: AttentionHeads
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    activation: Activation
    attention_bias: bool
    attention_scale: float
    attention_softcap: float | None
    logit_softcap: float | None
    tie_word_embeddings: bool
    dtype: TensorType
    eos_token_ids: tuple[int, ...]  # generation_config.json and the tokenizer may add more
    bidirectional: bool = False  # tokens see later ones too, as in BERT, so the model cannot generate
    # The loader fills in the rest.
    family: str = ""  # Transformers' `model_type`
    quantization: QuantizationConfig | None = None
    pooling: PoolingConfig | None = None  # None if the model generates text
    encoder: Encoder | None = field(default=None, compare=False)  # None if it takes only text, or is served so
    encoder_settings: str = ""  # all that its output depends on, besides its input and its weights
    text_only_reason: str | None = None  # why a model that was made for images is served without them

    @property
    def needs_float32(self) -> bool:
        """Whether a lower precision gives wrong results, so that `--dtype auto` must not choose one."""
        return False


def upper_layers_slide(hf: ConfigDict, layer: int) -> bool:
    return hf.get_bool("use_sliding_window") and layer >= hf.get_int("max_window_layers", 28, minimum=0)


def all_layers_slide(hf: ConfigDict, layer: int) -> bool:
    return hf.get_bool("use_sliding_window", True)


def parse_config(
    hf: ConfigDict,
    max_model_len: int | None,
    *,
    rope_theta: float | None = 10_000,
    is_sliding: Callable[[ConfigDict, int], bool] = upper_layers_slide,
    causal: bool = True,
    other_layer_types: tuple[str, ...] = (),
    read_moe: Callable[[ConfigDict, int], MoEConfig | None] | None = None,
) -> ModelConfig:
    """Parse Llama's keys, as Transformers 4 or 5 writes them.

    `rope_theta` is the family's default, or None if it learns its positions. `is_sliding` says whether a layer uses
    the sliding window, for configs without `layer_types`. `other_layer_types` are the family's layers without
    attention. `read_moe` reads a layer's experts, by default from Qwen's keys.
    """
    for key, value in (_REQUIRED_FLAGS | ({"is_causal": True} if causal else {"is_decoder": False})).items():
        if hf.get_bool(key, value) != value:
            raise StartupError(f"{key} is not supported when it is {str(not value).lower()}; choose another model")
    activation, heads = read_activation(hf, "silu"), attention_heads(hf)
    layers = tuple(
        LayerConfig(
            kind,
            read_rope(hf, kind, heads.size, rope_theta, max_model_len) if rope_theta and kind in LAYER_TYPES else None,
            hf.get_int("sliding_window") if kind == "sliding_attention" else None,
            (read_moe or softmax_moe)(hf, layer),
        )
        for layer, kind in enumerate(_layer_types(hf, is_sliding, LAYER_TYPES + other_layer_types))
    )
    if (experts := sum(layer.moe.num_experts for layer in layers if layer.moe)) > _MAX_TOTAL_EXPERTS:
        raise StartupError(
            f"its layers have {experts:,} experts in all, but at most {_MAX_TOTAL_EXPERTS:,} are supported"
        )
    positions = hf.get_int("max_position_embeddings")
    # A sliding window layer never sees distant positions, so its RoPE does not limit the context.
    limiting = "full_attention" if any(layer.type == "full_attention" for layer in layers) else "sliding_attention"
    if not (ropes := [layer.rope for layer in layers if layer.type == limiting]):
        raise StartupError("a model with no attention layer is not supported; choose a hybrid one")
    dtype = hf.content.get("dtype", hf.content.get("torch_dtype"))
    return ModelConfig(
        vocab_size=hf.get_int("vocab_size"),
        context=min(rope.context if rope else positions for rope in ropes),
        learned_positions=0 if rope_theta else positions,
        hidden_size=hf.get_int("hidden_size"),
        intermediate_size=hf.get_int("intermediate_size"),
        heads=heads,
        layers=layers,
        norm_eps=hf.get_float("rms_norm_eps", 1e-6),
        activation=activation,
        attention_bias=hf.get_bool("attention_bias"),
        attention_scale=hf.get_float("query_pre_attn_scalar", heads.size) ** -0.5,
        attention_softcap=hf.get_optional_float("attn_logit_softcapping"),
        logit_softcap=hf.get_optional_float("final_logit_softcapping"),
        tie_word_embeddings=hf.get_bool("tie_word_embeddings"),
        dtype=dtype if dtype in ("float32", "float16") else "bfloat16",
        eos_token_ids=_eos_token_ids(hf),
    )


def read_activation(hf: ConfigDict, default: str) -> Activation:
    if (name := str(hf.content.get("hidden_act", default))) not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; choose a model with {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def attention_heads(hf: ConfigDict) -> AttentionHeads:
    hidden_size, queries = hf.get_int("hidden_size"), hf.get_int("num_attention_heads", maximum=MAX_HEADS)
    if queries % (kv := hf.get_int("num_key_value_heads", queries)):
        raise StartupError(f"num_attention_heads ({queries}) must be a multiple of num_key_value_heads ({kv})")
    return AttentionHeads(queries, kv, hf.get_int("head_dim", hidden_size // queries, maximum=MAX_HEAD_SIZE))


def state_heads(hf: ConfigDict, keys: str, values: str, key_size: str, value_size: str) -> StateHeads:
    """Each argument names a config key."""
    sizes = (hf.get_int(key, maximum=_MAX_STATE_HEAD_SIZE) for key in (key_size, value_size))
    heads = StateHeads(hf.get_int(keys), hf.get_int(values, maximum=MAX_HEADS), *sizes)
    if heads.values % heads.keys:
        raise StartupError(f"{values} ({heads.values}) must be a multiple of {keys} ({heads.keys})")
    return heads


def conv_taps(hf: ConfigDict, key: str) -> int:
    return hf.get_int(key, minimum=2, maximum=_MAX_CONV_TAPS)


def with_layer_types(hf: ConfigDict, default: Callable[[int], str]) -> ConfigDict:
    """The config with `layer_types` filled in, if it has none."""
    if "layer_types" in hf.content:
        return hf
    return hf | {"layer_types": list(map(default, range(hf.get_int("num_hidden_layers", maximum=MAX_LAYERS))))}


def _layer_types(hf: ConfigDict, is_sliding: Callable[[ConfigDict, int], bool], known: tuple[str, ...]) -> list[str]:
    def default(layer: int) -> str:
        return "sliding_attention" if "sliding_window" in hf.content and is_sliding(hf, layer) else "full_attention"

    given = with_layer_types(hf, default).content["layer_types"]
    types = [_LAYER_TYPE_ALIASES.get(str(each), str(each)) for each in given] if isinstance(given, list) else []
    count = hf.get_int("num_hidden_layers", maximum=MAX_LAYERS)
    if len(types) != count or any(each not in known for each in types):
        raise StartupError(f"layer_types must give {' or '.join(known)} for each of the {count} layers")
    return types


def softmax_moe(hf: ConfigDict, layer: int) -> MoEConfig | None:
    """Qwen's experts."""
    experts = hf.get_int("num_experts", 0, minimum=0, maximum=_MAX_EXPERTS)
    if layer in hf.get_list("mlp_only_layers", []) or not experts or (layer + 1) % hf.get_int("decoder_sparse_step", 1):
        return None
    routing = Routing(hf.get_int("num_experts_per_tok", maximum=experts), hf.get_bool("norm_topk_prob"))
    shared_size = hf.get_int("shared_expert_intermediate_size", 0, minimum=0)
    return MoEConfig(experts, hf.get_int("moe_intermediate_size"), routing, shared_size)


def sigmoid_moe(hf: ConfigDict, layer: int) -> MoEConfig | None:
    """DeepSeek-V3's experts, which GLM and Nemotron have too."""
    if layer < hf.get_int("first_k_dense_replace", 0, minimum=0):
        return None
    if (scoring := hf.content.get("scoring_func", "sigmoid")) != "sigmoid":
        raise StartupError(f"the scoring_func {scoring!r} is not supported; choose a model with sigmoid")
    experts, size = hf.get_int("n_routed_experts", maximum=_MAX_EXPERTS), hf.get_int("moe_intermediate_size")
    groups = hf.get_int("n_group", 1)
    if experts % groups or (groups > 1 and experts < 2 * groups):
        raise StartupError(f"n_group ({groups}) must split the {experts} experts evenly, with at least 2 in each")
    top_groups = hf.get_int("topk_group", 1, maximum=groups)
    top_k = hf.get_int("num_experts_per_tok", maximum=experts // groups * top_groups)
    scale = hf.get_float("routed_scaling_factor", 1)
    routing = Routing(top_k, hf.get_bool("norm_topk_prob", True), "sigmoid", scale, groups, top_groups)
    shared_size = size * hf.get_int("n_shared_experts", 1, minimum=0)
    return MoEConfig(experts, size, routing, hf.get_int("moe_shared_expert_intermediate_size", shared_size, minimum=0))


def _eos_token_ids(hf: ConfigDict) -> tuple[int, ...]:
    given = hf.content.get("eos_token_id", [])
    ids = tuple(given) if isinstance(given, list) else (given,)
    if any(type(token) is not int for token in ids):
        raise StartupError(f"eos_token_id must be a token id or a list of them, not {given!r}")
    return ids
