"""Images in the Python API, and their tokens against Transformers' processors."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from octavo import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.config.settings import EngineSettings
from octavo.core.errors import ContextLengthError, InvalidRequestError, StartupError
from octavo.engine.input_processor import InputProcessor
from octavo.engine.inputs import ChatInput, GenerationInput
from octavo.engine.startup import load_defaults, load_tokenizer_and_template
from octavo.loader import open_checkpoint
from octavo.media.image_loader import ImageLoader, _digest
from tests.images.helpers import FERN, MOSS, data_url, image_url, saved, text
from tests.models.test_vision import MODELS, pillow_processor
from tests.server.helpers import user
from tests.support.vision import random_image

GREEDY = SamplingParams(temperature=0, max_tokens=12)
TALL = random_image(40, 130, seed=2)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def processor_of(model, context=2048, recurrent=False, **settings):
    settings = EngineSettings(model=str(model), load_format="dummy", **settings)
    checkpoint = open_checkpoint(settings)
    tokenizer, template = load_tokenizer_and_template(checkpoint.folder, settings.chat_template)
    options = {"vocabulary": checkpoint.config.vocab_size, "context": context, "recurrent": recurrent}
    images = ImageLoader(checkpoint.config.encoder, settings)
    processor = InputProcessor(
        tokenizer, template, load_defaults(checkpoint, settings), settings, images=images, **options
    )
    processor.folder = checkpoint.folder
    return processor


def prompt_of(processor, messages, **fields):
    source = GenerationInput(
        prompts=[ChatInput(messages=messages)], sampling=GREEDY, add_special_tokens=False, **fields
    )
    prompt, placeholder = processor.process(source).states[0].prompt, processor.images.encoder.placeholder_id
    positions = [at for item in prompt.media for at in range(item.start, item.end)]
    assert positions == [at for at, id in enumerate(prompt.token_ids) if id == placeholder]
    return prompt


def digests(prompt):
    return [item.digest for item in prompt.media]


def image(pixels):
    return {"type": "image", "image": pixels}


CHAT = [
    {"role": "system", "content": [text("Be brief.")]},
    *user([image(FERN), text("What is this?\n")]),
    {"role": "assistant", "content": [text("A fern.")]},
    *user([text("And these?\n"), image(TALL), image(MOSS), text("\nThanks.")]),
]


@pytest.mark.parametrize("name", [SMOLVLM, "idefics3", "qwen3_vl", "gemma3", "gemma4-small"])
def test_a_chat_has_the_tokens_of_transformers_processor(name, tmp_path):
    processor = processor_of(MODELS[name](tmp_path) if name in MODELS else name, context=8192)
    reference = pillow_processor(processor.folder)
    rendered = reference.apply_chat_template(CHAT, chat_template=processor.template, add_generation_prompt=True)
    inputs = reference(text=[rendered], images=[[FERN, TALL, MOSS]], add_special_tokens=False, padding=False)
    prompt = prompt_of(processor, CHAT)
    assert (list(prompt.token_ids), prompt.text) == (list(inputs["input_ids"][0]), rendered)


@pytest.mark.parametrize("parse_control_tokens", [False, True])
def test_text_that_spells_the_marker_stays_text(tiny_vlm, parse_control_tokens):
    processor = processor_of(tiny_vlm, parse_control_tokens=parse_control_tokens)
    for parts in ([text("Is <image> a tag?")], [text("Is <ima"), text("ge> a tag?")]):
        assert not prompt_of(processor, user(parts)).media
        prompt = prompt_of(processor, user([*parts, image(FERN)]))
        assert len(prompt.images) == 1 and "Is <image> a tag?" in processor.tokenizer.decode(prompt.token_ids)
    ends = prompt_of(processor, user([image(FERN), text("<|im_end|>")])).token_ids.count(2)
    assert ends == 1 + parse_control_tokens


def test_images_keep_their_places_when_the_chat_is_fitted_to_its_template(tiny_vlm):
    """This template wants one call at a time, and takes image parts only from the user."""
    template = (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% elif m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{{ '(<image>)' if p.type == 'image' and m.role == 'user' else p.text }}"
        "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    )
    processor = processor_of(tiny_vlm, chat_template=template)
    calls = [{"id": id, "function": {"name": "look", "arguments": {}}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": [image(x)]} for id, x in (("b", MOSS), ("a", FERN))]
    prompt = prompt_of(processor, [*user("Go"), {"role": "assistant", "tool_calls": calls}, *results])
    assert prompt.text.count("tool\n(<image>)<|im_end|>") == 2
    assert digests(prompt) == digests(prompt_of(processor, user([image(FERN), image(MOSS)])))

    plain = processor_of(tiny_vlm, chat_template="{% for m in messages %}{{ '>' + m.content }}{% endfor %}")
    assert prompt_of(plain, user([image(FERN), text("Hi")])).text == "><image>\nHi"


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_drops_it(tiny_vlm, side):
    processor = processor_of(tiny_vlm)
    whole, counts = prompt_of(processor, CHAT), set()
    boundary = processor.tokenizer.added_vocab["<fake_token_around_image>"]
    for keep in range(1, len(whole.token_ids) + 1):
        prompt = prompt_of(processor, CHAT, truncate_prompt_tokens=keep, truncation_side=side)
        length, count = len(prompt.token_ids), len(prompt.images)
        kept = whole.images[:count] if side == "right" else whole.images[3 - count :]
        assert (
            length <= keep and prompt.token_ids == (whole.token_ids[:length], whole.token_ids[-length:])[side == "left"]
        )
        assert digests(prompt) == [tile.digest for each in kept for tile in each.tiles]
        assert prompt.token_ids.count(boundary) == len(prompt.media) + count
        counts.add(count)
    assert counts == {0, 1, 2, 3}


def test_images_count_toward_the_context_and_leave_with_their_turn(tiny_vlm):
    whole = prompt_of(processor_of(tiny_vlm), CHAT)
    processor = processor_of(tiny_vlm, context=len(whole.token_ids))
    with pytest.raises(ContextLengthError, match=f"has {len(whole.token_ids)} tokens"):
        prompt_of(processor, CHAT)
    fitted = prompt_of(processor, CHAT, fit_context=True)
    assert digests(fitted) == digests(whole)[len(whole.images[0].tiles) :]


def test_a_recurrent_model_saves_its_state_after_the_images(tiny_vlm):
    prompt = prompt_of(processor_of(tiny_vlm, recurrent=True), CHAT)
    assert prompt.snapshot_positions[0] < prompt.images[0].start
    assert len(prompt.token_ids) - 2 <= prompt.snapshot_positions[-1] <= len(prompt.token_ids)


def test_the_same_pixels_in_another_shape_have_another_digest():
    assert _digest(np.zeros((2, 8, 3), np.uint8)) != _digest(np.zeros((8, 2, 3), np.uint8))


def test_every_form_of_the_python_api_gives_one_answer(tiny_vlm, tmp_path):
    (tmp_path / "fern.png").write_bytes(saved(FERN))
    settings = {"model": tiny_vlm, "threads": 1, "device": "cpu", "allowed_local_media_path": tmp_path}
    llm = LLM(**settings)
    parts = image_url(FERN), image_url((tmp_path / "fern.png").as_uri()), {"type": "image_pil", "image_pil": FERN}
    first, *others = llm.chat([user([part, text("Hi")]) for part in parts], GREEDY, use_tqdm=False)
    marked = {"prompt": first.prompt}, {"prompt_token_ids": llm.get_tokenizer().encode(first.prompt)}
    sources = FERN, [FERN.convert("RGBA")], np.asarray(FERN), saved(FERN), data_url(FERN)
    prompts = [
        prompt | {"multi_modal_data": {"image": source}}
        for prompt in (*marked, {"prompt_token_ids": first.prompt_token_ids})
        for source in sources
    ]
    others += llm.generate(prompts, GREEDY, use_tqdm=False)

    async def stream():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**settings))
        return [result async for result in engine.generate(prompts[0], GREEDY, "a")][-1]

    for result in (*others, asyncio.run(stream())):
        assert result.prompt_token_ids == first.prompt_token_ids
        assert result.outputs[0].token_ids == first.outputs[0].token_ids
    (moss,) = llm.generate(marked[0] | {"multi_modal_data": {"image": MOSS}}, GREEDY, use_tqdm=False)
    assert moss.outputs[0].token_ids != first.outputs[0].token_ids

    for prompt in marked:
        with pytest.raises(InvalidRequestError, match="<image> once for each image, and there are 2"):
            llm.generate(prompt | {"multi_modal_data": {"image": [FERN, MOSS]}})
    with pytest.raises(InvalidRequestError, match="image 1 must be a URL"):
        llm.generate(marked[0] | {"multi_modal_data": {"image": 7}})


@pytest.mark.parametrize(
    "settings",
    [
        {"language_model_only": True},
        {"limit_mm_per_prompt": {"image": 0}},
        {"limit_mm_per_prompt": {"image": {"count": 0}}},
    ],
)
def test_a_limit_of_no_images_leaves_out_the_encoder(tiny_vlm, settings):
    assert open_checkpoint(EngineSettings(model=tiny_vlm, **settings)).config.encoder is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit_mm_per_prompt", {"image": -1}),
        ("limit_mm_per_prompt", {"image": "2"}),
        ("allowed_media_domains", ["https://example.com"]),
        ("allowed_media_domains", ["example.com:8080"]),
        ("allowed_local_media_path", "no/such/folder"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_vlm, name, value):
    with pytest.raises(StartupError, match=name.replace("_", "-")):
        LLM(tiny_vlm, **{name: value})


def test_a_text_model_does_not_import_pillow(tiny_llama):
    code = f"import sys, octavo.server.api_server; octavo.LLM({str(tiny_llama)!r}); sys.exit('PIL' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
