"""Opens a model together with the drafter that --speculative-config names, or that its own files hold."""

import logging
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from octavo.config.settings import EngineSettings, Quantization
from octavo.config.speculative import SpeculativeConfig, parse_speculative_config
from octavo.core.batch import Ints
from octavo.core.errors import DrafterMismatchError, StartupError
from octavo.loader.checkpoint import (
    Checkpoint,
    check_files,
    download_options,
    has_model_files,
    open_model_files,
    open_safetensors,
)
from octavo.loader.drafter import DraftModel
from octavo.loader.files import read_json
from octavo.loader.hub import resolve_model
from octavo.loader.quantized import read_quantization
from octavo.loader.views import MappedWeights, StoredWeights
from octavo.loader.weights import ALL_ROWS, QuantFormat, QuantizedWeight, Tensor, WeightSource
from octavo.models import build_program, families
from octavo.models.config_dict import ConfigDict
from octavo.models.draft_heads import EAGLE3_MAPPER, Eagle3Config, eagle3_program, is_eagle3, mtp_program, parse_eagle3
from octavo.models.family import EMBEDDING, LM_HEAD, Shape
from octavo.models.layers import embedding_table
from octavo.models.program import Program, Weight

logger = logging.getLogger(__name__)

_MAX_VOCAB_PADDING = 512  # models with one tokenizer pad their embeddings to different sizes
_COMPARED_ROWS = 64
# On a CPU, int4 makes a draft about 40% cheaper, and 3% fewer are accepted. That pays from this share of the target.
_MIN_SIZE_FOR_INT4 = 1 / 20
_MTP_LAYER_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def open_checkpoint(settings: EngineSettings) -> Checkpoint:
    """Find or download the model and any drafter, and read their configs and the headers of their weights."""
    target, speculation = open_model_files(settings), parse_speculative_config(settings)
    if speculation and speculation.method == "auto":
        return replace(target, drafter=_default_drafter(target, settings) if target.stored else None)
    if not speculation or speculation.method not in _OPENERS:
        return target
    if target.config.pooling or (target.config.encoder and target.config.encoder.cross_kv):
        raise DrafterMismatchError(
            "--speculative-config: a drafter is only for decoder models that generate: remove it"
        )
    _require_full_attention(target, settings)
    drafter = _OPENERS[speculation.method](target, settings, speculation)
    context = min(drafter.context, speculation.max_model_len or drafter.context)
    asked = _on_load(speculation.quantization)
    return replace(target, drafter=replace(drafter, context=context, quantization=asked or drafter.quantization))


def declared_mtp_head(target: Checkpoint, settings: EngineSettings) -> DraftModel | None:
    """The head that the model would use, judging by its config alone."""
    speculation = parse_speculative_config(settings)
    if speculation and speculation.method == "mtp":
        return _open_mtp(target, settings, speculation)
    hf = ConfigDict(read_json(target.folder / "config.json"))
    declared = any(part.content.get(key) for part in (hf, hf.section("text_config")) for key in _MTP_LAYER_KEYS)
    return _default_drafter(target, settings) if declared and speculation and speculation.method == "auto" else None


def drafter_settings(settings: EngineSettings) -> EngineSettings | None:
    """Settings whose model is the drafter, if that has files of its own."""
    try:
        speculation = parse_speculative_config(settings)
    except StartupError:  # the check of the settings reports it
        return None
    if not (speculation and speculation.model and speculation.method != "mtp"):
        return None
    # It takes the target's token ids, so its own tokenizer is not needed.
    own = replace(settings, model=speculation.model, revision=speculation.revision, tokenizer=settings.model)
    return replace(
        own, hf_overrides=None, mm_processor_kwargs=None, max_model_len=None, runner="auto", speculative_config=None
    )


def is_downloaded(settings: EngineSettings) -> bool:
    """Whether the model and any drafter are here."""
    return all(has_model_files(each) for each in (settings, drafter_settings(settings)) if each)


def _require_full_attention(target: Checkpoint, settings: EngineSettings) -> None:
    """A drafter uses the target's block ids, so some layer must keep the blocks of the whole sequence."""
    context = settings.max_model_len or target.config.context
    windows = [spec.sliding_window or context for spec in build_program(target.config).cache_specs]
    if (longest := max(windows, default=context)) < context:
        raise DrafterMismatchError(
            "--speculative-config: a drafter needs a model that keeps all its keys and values in some layer: "
            f"add --max-model-len {longest}, or use the method suffix"
        )


def _on_load(quantization: str | None) -> Quantization | None:
    return cast(Quantization, quantization) if quantization in ("int8", "int4") else None


def _open_draft_model(target: Checkpoint, settings: EngineSettings, speculation: SpeculativeConfig) -> DraftModel:
    own = drafter_settings(settings)
    assert own
    draft = open_model_files(own)
    config = replace(draft.config, encoder=None)
    if config.pooling or abs(config.vocab_size - target.config.vocab_size) > _MAX_VOCAB_PADDING:
        raise DrafterMismatchError(
            f"--speculative-config: {draft.name} cannot draft for {target.name}: choose a smaller model that generates "
            f"text with the same tokenizer (their vocabularies have {config.vocab_size} and {target.config.vocab_size} "
            "tokens)"
        )
    program = build_program(config)
    draft.require(program.shapes | (draft.config.encoder.shapes if draft.config.encoder else {}))
    size = program.num_active_parameters / build_program(target.config).num_active_parameters
    has_precision = speculation.quantization or config.quantization or settings.dtype != "auto"
    drafter = DraftModel("draft_model", draft.name, program, draft.weights, config.context)
    return drafter if has_precision or size < _MIN_SIZE_FOR_INT4 else replace(drafter, cpu_quantization="int4")


def _default_drafter(target: Checkpoint, settings: EngineSettings) -> DraftModel | None:
    """Hosts are started by hand, so with several, one could take the head while another leaves it out."""
    if target.config.pooling or settings.pipeline_parallel_size > 1 or settings.nnodes > 1:
        return None
    try:
        head = _open_mtp(target, settings, SpeculativeConfig())
        _require_full_attention(target, settings)
        return replace(head, optional=True)
    except DrafterMismatchError:
        return None
    except StartupError as error:
        logger.warning("The MTP head is not used: %s", error)
        return None


def _open_mtp(target: Checkpoint, settings: EngineSettings, speculation: SpeculativeConfig) -> DraftModel:
    config, family, own = target.config, families()[target.config.family], None
    if speculation.model not in (None, settings.model):
        raise DrafterMismatchError(
            f"--speculative-config: an MTP head is read from the model's own files, not from {speculation.model}: "
            "leave the flag out, and the model's own head is used if it has one"
        )
    if family.mtp and target.stored:
        layout = family.mtp(config)
        mapper = replace(family.weights_mapper(config), only=layout.tensors, renames=layout.renames, ignored=None)
        own = MappedWeights(target.stored, config, mapper)
    if not family.mtp or (own and not own.views):
        raise DrafterMismatchError(
            f"--speculative-config: {target.name} has no MTP head that can be used: choose another method"
        )
    program = mtp_program(family, config, has_experts=not own or "model.layers.0.mlp.gate.weight" in own.views)
    head = replace(target, name=f"the MTP head of {target.name}")
    program, weights = _join_weights(program, head, own, target)
    return DraftModel("mtp", target.name, program, weights, config.context, _on_load(settings.quantization))


def _open_eagle3(target: Checkpoint, settings: EngineSettings, speculation: SpeculativeConfig) -> DraftModel:
    head, own = _open_eagle3_files(settings, target)
    config, sizes = cast(Eagle3Config, head.config), target.config
    count = len(sizes.layers)
    layers = tuple(sorted(config.target_layers or (2, count // 2, count - 3)))
    has_table, has_lm_head = (not own or name in own.views for name in (EMBEDDING, LM_HEAD))
    if (
        config.target_hidden_size != sizes.hidden_size
        or (config.hidden_size != sizes.hidden_size and not (has_table and has_lm_head))
        or abs(config.vocab_size - sizes.vocab_size) > _MAX_VOCAB_PADDING
        or not 0 <= layers[0] <= layers[-1] <= count
    ):
        raise DrafterMismatchError(
            f"--speculative-config: {head.name} reads the layers {list(layers)} of a model with a hidden size of "
            f"{config.target_hidden_size} and {config.vocab_size} tokens, but {target.name} has {count} layers, "
            f"{sizes.hidden_size} and {sizes.vocab_size}: choose a head that was trained for it"
        )
    if own and has_table and _is_targets_embedding(own, target):
        del own.views[EMBEDDING]
        has_table = False
    lm_head = Weight(EMBEDDING if sizes.tie_word_embeddings else LM_HEAD, embedding_table(sizes).shape)
    if has_table and not has_lm_head and lm_head.name == EMBEDDING:
        raise StartupError(f"{head.name} lacks {LM_HEAD}: download or export it again")
    table = embedding_table(config if has_table else sizes)
    program = eagle3_program(config, len(layers), table, None if has_lm_head else lm_head)
    program, weights = _join_weights(program, head, own, target)
    ids = _target_ids(head.stored, config) if head.stored and has_lm_head else None
    # RoPE sets no limit, and many heads state the length of their training texts as their context.
    drafter = DraftModel("eagle3", head.name, program, weights, sizes.context)
    return replace(drafter, target_layers=layers, hidden_column=len(layers) * sizes.hidden_size, target_ids=ids)


def _open_eagle3_files(settings: EngineSettings, target: Checkpoint) -> tuple[Checkpoint, MappedWeights | None]:
    own = drafter_settings(settings)
    assert own
    folder = resolve_model(own.model, **download_options(own))
    if not is_eagle3(content := read_json(folder / "config.json")):
        raise StartupError(f"--speculative-config: {own.model} is not an EAGLE-3 head: try the method draft_model")
    try:
        hf = ConfigDict(content)
        config = replace(parse_eagle3(hf, settings.max_model_len), quantization=read_quantization(folder, hf))
    except StartupError as error:
        raise StartupError(f"{folder / 'config.json'}: {error}") from None
    head = Checkpoint(own.model, folder, config, {}, target.weights, None)
    if not target.stored:
        return head, None
    stored = open_safetensors(folder, own.model, config)
    return replace(head, stored=stored), MappedWeights(stored, config, EAGLE3_MAPPER)


def _is_targets_embedding(own: MappedWeights, target: Checkpoint) -> bool:
    """Most heads hold a copy of it. A sample of rows is enough, because a mistake would only make drafts worse."""
    shape, theirs = own.views[EMBEDDING].shape, cast(MappedWeights, target.weights)
    if not shape or shape != theirs.shapes.get(EMBEDDING):
        return False
    rows = (slice(row, row + 1) for row in range(0, shape[0], -(-shape[0] // _COMPARED_ROWS)))
    pairs = ([each.read_rows(EMBEDDING, row).to_float32() for each in (own, theirs)] for row in rows)
    return all(np.allclose(first, second, rtol=0.01, atol=1e-6) for first, second in pairs)  # the types may differ


def _target_ids(stored: StoredWeights, config: Eagle3Config) -> Ints | None:
    """`d2t` holds what to add to each of the head's ids."""
    size, d2t = config.draft_vocab_size, stored.tensors.get("d2t")
    if not d2t and size == config.vocab_size:
        return None
    if d2t and d2t.shape == (size,) and d2t.type in ("I64", "I32"):
        ids = np.arange(size) + d2t.map()
        if ids.min() >= 0 and ids.max() < config.vocab_size:
            return ids.astype(np.int32) if d2t.map().any() else None
    raise StartupError(f"{stored.name} needs a d2t that maps its {size} tokens to the model's: download it again")


def _join_weights(
    program: Program, head: Checkpoint, own: MappedWeights | None, target: Checkpoint
) -> tuple[Program, WeightSource]:
    """Check the head's tensors. It takes the embedding and the LM head from the target, unless it has its own."""
    if not (own and head.stored):  # the weights are random
        theirs = build_program(target.config).weights
        shared = frozenset(each for each in program.weights if each.name in (EMBEDDING, LM_HEAD) and each in theirs)
        return replace(program, shared_weights=shared), target.weights
    names = {EMBEDDING, LM_HEAD} - own.views.keys()
    check = partial(check_files, head.stored.tensors, own, head.folder)
    expected = {name: shape for name, shape in program.shapes.items() if name not in names}
    replace(head, weights=own, shapes=own.shapes, check_files=check).require(expected)
    shared = frozenset(weight for weight in program.weights if weight.name in names)
    return replace(program, shared_weights=shared), _HeadWeights(own, target.weights)


class _HeadWeights:
    """A `WeightSource` that takes from the target what the head lacks."""

    def __init__(self, own: MappedWeights, target: WeightSource) -> None:
        self._own, self._target = own, target
        self.name, self.identity, self.dtype = own.name, f"{own.identity} {target.identity}", own.dtype
        self.embedding_stays_mapped = self._source(EMBEDDING).embedding_stays_mapped

    def read(self, name: str, shape: Shape) -> Tensor:
        return self._source(name).read(name, shape)

    def quant_format(self, name: str) -> QuantFormat | None:
        return self._source(name).quant_format(name)

    def read_quantized(self, name: str, rows: slice = ALL_ROWS) -> QuantizedWeight:
        return self._source(name).read_quantized(name, rows)

    def _source(self, name: str) -> WeightSource:
        return self._own if name in self._own.views else self._target


_OPENERS = {"draft_model": _open_draft_model, "mtp": _open_mtp, "eagle3": _open_eagle3}
