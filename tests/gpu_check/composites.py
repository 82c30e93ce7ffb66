"""Models that have an encoder or a drafter beside them, with two layers of real models' shapes."""

import functools
from unittest import mock

import numpy as np
import torch

from octavo.config.settings import EngineSettings
from octavo.core.media import MediaItem
from octavo.core.request import Request, SamplingConfig
from octavo.distributed.loading import prepare_program
from octavo.engine.drafter import Drafter
from octavo.models import build_program
from octavo.scheduler.cost_model import CostModel, StepLoad
from tests.gpu_check import reference, shapes
from tests.gpu_check.engines import CUT, GEMMA4, HYBRID, LLAMA, SMALL, answers, logprob_error, reference_weights
from tests.gpu_check.reference import expect, expect_close
from tests.gpu_check.shapes import REHEARSAL, checkpoint_of, few, prompts, serving

_PLACEHOLDER = 5
_IMAGES = {"image_token_id": _PLACEHOLDER, "image_token_index": _PLACEHOLDER, "preprocessor_config": {"resample": 3}}


def _tower(patch_size, image_size=None, **more):
    """SigLIP's sizes, which give heads of 72, under the names of every family."""
    layers, width, inner, heads = (1, 48, 80, 2) if REHEARSAL else (2, 1152, 4304, 16)
    tower = {"num_hidden_layers": layers, "depth": layers, "hidden_size": width, "intermediate_size": inner}
    tower |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), heads)
    tower |= {"head_dim": width // heads, "patch_size": patch_size, "image_size": image_size}
    return _IMAGES | {"vision_config": tower | more}


_SIDE = 32 if REHEARSAL else 896  # pixels
_SMOLVLM = LLAMA | _tower(16, _SIDE) | {"model_type": "idefics3"}
_SMOLVLM |= {"preprocessor_config": {"max_image_size": {"longest_edge": _SIDE}}}
_QWEN3_VL = LLAMA | _tower(16, deepstack_visual_indexes=[0]) | {"model_type": "qwen3_vl"}
_GEMMA3 = shapes.GEMMA2_2B | CUT | _tower(16, _SIDE) | {"model_type": "gemma3", "sliding_window": 150}
_GEMMA3 |= {"mm_tokens_per_image": 4 if REHEARSAL else 196}
_GEMMA4 = GEMMA4 | _tower(16, use_clipped_linears=True, pooling_kernel_size=1 if REHEARSAL else 3)
_GEMMA4 |= {"use_bidirectional_attention": "vision", "preprocessor_config": {"max_soft_tokens": 70}}
_FRAMES, _WIDTH, _HEADS = (8, 32, 2) if REHEARSAL else (3000, 1280, 20)
_WHISPER = shapes.BERT | CUT | {"model_type": "whisper", "d_model": _WIDTH, "num_mel_bins": 128}
_WHISPER |= {"max_source_positions": _FRAMES // 2, "max_target_positions": 8 if REHEARSAL else 448}
_WHISPER |= {"num_attention_heads": _HEADS, "num_key_value_heads": _HEADS}
for _stack in ("encoder", "decoder"):
    _WHISPER |= {f"{_stack}_layers": 2, f"{_stack}_attention_heads": _HEADS, f"{_stack}_ffn_dim": 4 * _WIDTH}

# Each with the shape of its input.
MEDIA = {
    "SmolVLM": (_SMOLVLM, (_SIDE, _SIDE, 3)),
    "Qwen3-VL": (_QWEN3_VL, (32, 64, 3) if REHEARSAL else (640, 960, 3)),
    "Qwen3.5 with images": (HYBRID | _tower(16), (64, 32, 3) if REHEARSAL else (960, 640, 3)),
    "Gemma 3 with images": (_GEMMA3, (_SIDE, _SIDE, 3)),
    "Gemma 4 with images": (_GEMMA4, (16, 32, 3) if REHEARSAL else (336, 480, 3)),
    "Whisper": (_WHISPER, (_FRAMES, 128)),
}
DRAFTERS = {
    "a draft model": (LLAMA | {"draft_config": LLAMA}, "draft_model"),
    "an MTP head": (HYBRID, "mtp"),
    "an EAGLE-3 head": (
        LLAMA | {"draft_config": LLAMA | {"draft_vocab_size": 100, "eagle_aux_hidden_state_layer_ids": [0, 1]}},
        "eagle3",
    ),
}


def _encode(gpu, encoder, source, data):
    arrays = {weight: source.read(weight.name, weight.shape).to_float32() for weight in encoder.arrays}
    encoding, output = encoder.encode(data, arrays), None
    while True:
        try:
            stage, *given = encoding.send(output)
        except StopIteration as done:
            return torch.tensor(done.value, device=gpu.device).float()
        program = encoder.stages[stage].program
        features, ids = (None if each is None else torch.tensor(each, device=gpu.device) for each in given)
        weights, inputs = reference_weights(gpu, program, source), reference.Inputs(features.float(), ids)
        output = reference.results(program, weights, [], inputs)["hidden_states"].cpu().numpy()


def _inputs(item, encoded, length):
    features = encoded.new_full((length, encoded.shape[1]), torch.nan)
    features[item.start : item.end] = encoded
    last_visible = torch.arange(length, device=encoded.device)
    ids = last_visible[:, None].repeat(1, 3)
    if item.grid:
        ids[item.start : item.end] = item.start + torch.cartesian_prod(*map(torch.arange, (1, *item.grid)))
        ids[item.end :] -= item.length - max(item.grid)
    last_visible[item.start : item.end] = item.end - 1
    return reference.Inputs(features, ids, last_visible)


def media(gpu, shape, size, tolerance=0.3, **settings):
    """Prompts with the same image or audio at different places, beside one with only text."""
    checkpoint, generator = checkpoint_of(shape), np.random.default_rng(0)
    encoder, program = checkpoint.config.encoder, build_program(checkpoint.config)
    data = generator.standard_normal(size, np.float32) if encoder.cross_kv else generator.integers(0, 256, size, "u1")
    encoded = _encode(gpu, encoder, checkpoint.weights, data)
    grid = (size[0] // 32, size[1] // 32) if encoder.rope_axes else None
    requests = [] if encoder.cross_kv else [Request("text", prompts(9)[0], few(20), logprobs=0)]
    for index, text in enumerate(prompts(3, 40, 300)[: 1 if REHEARSAL else 3]):
        start = 0 if encoder.cross_kv else len(text) // 2
        item = MediaItem(start, len(encoded), b"", data, grid, bool(encoder.bidirectional_tokens))
        prompt = (*text[:start], *[_PLACEHOLDER] * item.length, *text[start:])
        options = {"media": (item,), "aux_hidden_states": bool(encoder.cross_kv)}
        requests.append(Request(str(index), prompt, few(20), logprobs=0, **options))
    with serving(shape, **SMALL | {"max_model_len": None} | settings) as engine:
        results = answers(engine, requests)
    weights, errors = reference_weights(gpu, program, checkpoint.weights), []
    for request, (tokens, entries, states) in zip(requests, results, strict=True):
        sequence, kv = [*request.prompt_ids, *tokens[:-1]], {}
        inputs = _inputs(request.media[0], encoded, len(sequence)) if request.media else reference.Inputs()
        if cross_kv := encoder.cross_kv:
            own = reference_weights(gpu, cross_kv, checkpoint.weights)
            keys = reference.results(cross_kv, own, [], reference.Inputs(encoded), kv)["aux_hidden_states"]
        wanted = reference.results(program, weights, sequence, inputs, kv)
        errors.append(logprob_error(wanted["logits"], tokens, entries, tolerance))
        if cross_kv:
            rows = torch.cat([keys, wanted["aux_hidden_states"][len(keys) :]])
            expect_close(torch.tensor(states, device=gpu.device), rows, tolerance / 5, "what word timestamps read")
    return {"largest error in a log-probability": max(errors)}


def _fixed_cost(seconds):
    cost = CostModel([(StepLoad().with_span(0, rows, 1), seconds) for rows in (1, 512)])
    cost.seconds = lambda load: seconds * (1 + load.rows / 1000)
    return cost


def drafter(gpu, shape, method, tolerance=0.2, **settings):
    """The target's output and each step's first draft. With these costs, drafting always pays."""
    settings = settings | {"speculative_config": {"method": method, "num_speculative_tokens": 2}}
    checkpoint, first_drafts, drafted = checkpoint_of(shape, **settings), Drafter.first_drafts, []
    head, sampling = checkpoint.drafter, SamplingConfig(temperature=1, top_p=0.95, seed=1)
    texts = prompts(33, 7, 150)[: 1 if REHEARSAL else 3]
    requests = [Request(str(n), text, 6 if REHEARSAL else 30, sampling, logprobs=0) for n, text in enumerate(texts)]

    def record(self, sequences):
        drafts = first_drafts(self, sequences)
        drafted.extend((each.request, len(each.tokens), draft) for each, draft in zip(sequences, drafts, strict=True))
        return drafts

    with (
        mock.patch.object(Drafter, "first_drafts", record),
        mock.patch("octavo.engine.core.probe", return_value=_fixed_cost(1e-2)),
        mock.patch("octavo.engine.drafter.probe", return_value=_fixed_cost(1e-5)),
        serving(shape, **SMALL, **settings, speculation=True) as engine,
    ):
        results = answers(engine, requests)
        if engine.executor.device.kind == "cuda":
            theirs, own = (
                each.runner.model.weights for each in (engine.executor.main, engine.executor.drafter.executor)
            )
            shared = [own.matrices[each,] is theirs.matrices[each,] for each in head.program.shared_weights]
            expect(all(shared) and bool(shared) == head.is_head, "only a head shares the target's matrices")
    expect(drafted, "the drafter runs")

    program, _ = prepare_program(checkpoint, EngineSettings(model="dummy"))
    weights, draft_weights = (reference_weights(gpu, each, checkpoint.weights) for each in (program, head.program))
    errors, agreed = [], 0
    for request, (tokens, entries, _) in zip(requests, results, strict=True):
        sequence, inputs = [*request.prompt_ids, *tokens], reference.Inputs()
        wanted = reference.results(program, weights, sequence[:-1])
        errors.append(logprob_error(wanted["logits"], tokens, entries, tolerance, greedy=False))
        if head.is_head:
            states = wanted["aux_hidden_states"]
            padding = 0, head.program.feature_width - states.shape[1], 1, -1  # each row takes the one before it
            inputs = reference.Inputs(torch.nn.functional.pad(states, padding))
        wanted = reference.results(head.program, draft_weights, sequence[:-1], inputs)
        for length, draft in (each[1:] for each in drafted if each[0] is request):
            error = abs(wanted["logits"][length - 1].log_softmax(0)[draft.token].item() - np.log(draft.probability))
            expect(error <= tolerance, f"a draft's log-probability is within {tolerance} (it is off by {error:.3f})")
            if head.is_head:
                hidden = torch.tensor(draft.hidden, device=gpu.device)
                expect_close(hidden, wanted["hidden_states"][length - 1], tolerance / 4, "a draft's hidden state")
            agreed += draft.token == sequence[length]
    expect(head.is_head or agreed > 0.7 * len(drafted), "a copy of the target shares its random draws")
    return {"largest error in a log-probability": max(errors)}


def cases():
    """A rehearsal has so few tokens that rounding to 16 bits could hide a wrong mask, so most parts are exact there."""
    parts = {name: (drafter, shape, method) for name, (shape, method) in DRAFTERS.items()}
    parts |= {name: (media, shape, size) for name, (shape, size) in MEDIA.items()}

    def run(name, gpu, **settings):
        check, *arguments = parts[name]
        exact = REHEARSAL and name not in ("a draft model", "SmolVLM")
        return check(gpu, *arguments, **{"tolerance": 1e-3, "dtype": "float32"} if exact else {}, **settings)

    return {name: functools.partial(run, name) for name in parts}
