"""Models that take images, against Transformers and its Pillow processors."""

import hashlib
import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from octavo.backends.pipeline import max_stages
from octavo.bench.plan import Hardware, plan_memory, read_model_spec
from octavo.config.settings import EngineSettings
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.core.media import MediaItem
from octavo.core.request import Request
from octavo.distributed import open_executor
from octavo.engine.core import EngineCore
from octavo.loader import open_checkpoint
from octavo.loader.lora import read_adapter
from octavo.models import build_program
from tests.loader.quantizers import LAYOUTS, quantize_as_stored
from tests.support import vision
from tests.support.heads import MTP
from tests.support.vision import random_image

MODELS = {
    "idefics3": vision.write_smolvlm,
    "smolvlm": partial(vision.write_smolvlm, family="smolvlm"),
    **{
        family: partial(vision.write_qwen, family=family)
        for family in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
    "gemma3": vision.write_gemma3,
    "gemma4-small": vision.write_gemma4,
    "gemma4-large": partial(vision.write_gemma4, large=True),
}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = [random_image(150, 97), random_image(60, 170, seed=1)]
TEXTS = ["Compare this picture, which comes first, ", " with that one: ", " and name the block of code. " * 4]


def pillow_processor(folder):
    """Without the parts for video and audio, which need packages that are not installed."""
    config = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, config.pop("processor_class").replace("SmolVLM", "Idefics3"))
    images = AutoImageProcessor.from_pretrained(folder, backend="pil")
    unused = dict.fromkeys({"video_processor", "feature_extractor"} & set(kind.get_attributes()))
    with patch.object(kind, "check_argument_for_proper_class"):
        return kind(image_processor=images, tokenizer=AutoTokenizer.from_pretrained(folder), **unused, **config)


class Model:
    def __init__(self, folder, texts=TEXTS, **processor):
        self.folder, self.texts = folder, texts
        self.settings = {"model": str(folder), "dtype": "float32", "max_model_len": 1024, "device": "cpu"}
        self.settings |= {"mm_processor_kwargs": processor} if processor else {}
        self.encoder = open_checkpoint(EngineSettings(**self.settings)).config.encoder
        self.processor, self.options = pillow_processor(folder), processor

    def prompt(self, images):
        return self.encoder.marker.join(self.texts[-len(images) - 1 :])

    def inputs(self, images, **options):
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"} | self.options | options
        return self.processor(text=[self.prompt(images)], images=[images], **options)

    def request(self, images, name="a", max_tokens=6, **options):
        first, *rest = self.prompt(images).split(self.encoder.marker)
        parts, ids, media, text = [], [], [], first
        for image, after in zip(images, rest, strict=True):
            parts += [*self.encoder.process(image), after]
        for part in parts:
            if isinstance(part, str):
                text += part
                continue
            ids, text = ids + self.processor.tokenizer.encode(text, add_special_tokens=False), ""
            digest = hashlib.sha256(part.pixels.tobytes()).digest()
            media.append(MediaItem(len(ids), part.length, digest, part.pixels, part.grid, part.bidirectional))
            ids += [self.encoder.placeholder_id] * part.length
        ids += self.processor.tokenizer.encode(text, add_special_tokens=False)
        return Request(name, tuple(ids), max_tokens, logprobs=20, media=tuple(media), **options)

    @contextmanager
    def engine(self, **options):
        settings = EngineSettings(**self.settings | options)
        with closing(EngineCore(open_executor(open_checkpoint(settings), settings), settings)) as engine:
            yield engine

    def assert_pixels(self, image):
        request, inputs = self.request([image]), self.inputs([image], do_rescale=False, do_normalize=False)
        assert list(request.prompt_ids) == inputs["input_ids"][0].tolist()
        tiles, expected = np.stack([item.data for item in request.media]), inputs["pixel_values"].numpy()
        size = getattr(self.processor.image_processor, "patch_size", None)
        if "image_grid_thw" in inputs:  # [block row, block column, row, column, channel, time, y, x]
            rows, columns = inputs["image_grid_thw"][0, 1:] // 2
            assert request.media[0].grid == (rows, columns)
            expected = expected.reshape(rows, columns, 2, 2, 3, 2, size, size)[:, :, :, :, :, 0].transpose(
                0, 2, 5, 1, 3, 6, 4
            )
        elif "image_position_ids" in inputs:  # [row, column, y, x, channel], and then padding
            columns, rows = inputs["image_position_ids"][0].amax(0) + 1
            expected = expected[0, : rows * columns].reshape(rows, columns, size, size, 3).swapaxes(1, 2)
        else:
            expected = np.moveaxis(expected, -3, -1)
        np.testing.assert_array_equal(tiles, expected.reshape(tiles.shape))

    def assert_answers(self, images, events, tolerance=2e-4):
        """The greedy tokens and the likeliest logprobs at each step are those of Transformers."""
        network = AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation="eager"
        )
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        expected = network.generate(**self.inputs(images), max_new_tokens=len(tokens(events)), **options)
        assert events[-1].finish.reason == "length"
        for own, logits in zip(scores(events), expected.logits, strict=True):
            theirs = logits[0].log_softmax(-1).numpy()[list(own.top_ids)]
            np.testing.assert_allclose(own.top_logprobs, theirs, atol=tolerance)
        assert tokens(events) == expected.sequences[0, -len(expected.logits) :].tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    edited = {name: edit(name, each.clone()) for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file({name: each for name, each in edited.items() if each is not None}, folder / "model.safetensors")


def scores(events):
    return [each for event in events for each in event.logprobs or ()]


def tokens(events):
    return [token for event in events for token in event.token_ids]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: MODELS[name](tmp_path_factory.mktemp("vision")))


@pytest.fixture(scope="module", params=MODELS)
def model(request, folder_of):
    return Model(folder_of(request.param))


def test_images_of_any_shape_become_the_pixels_and_tokens_of_transformers(model):
    for size in [(150, 97), (60, 170), (64, 64), (40, 24), (1, 1), (7, 5), (700, 4), (5, 900), (1001, 333)]:
        model.assert_pixels(random_image(*size))
        tile = next(part for part in model.encoder.process(random_image(*size)) if not isinstance(part, str))
        assert tile.length <= min(stage.max_rows for stage in model.encoder.stages.values())


def test_two_images_give_the_logits_of_transformers_whole_chunked_and_cached(model):
    request = model.request(IMAGES)
    assert list(request.prompt_ids) == model.inputs(IMAGES)["input_ids"][0].tolist()
    with model.engine() as engine:
        whole = engine.run([request])["a"]
    model.assert_answers(IMAGES, whole)
    with model.engine(max_num_batched_tokens=model.encoder.bidirectional_tokens + 7, max_num_seqs=2) as engine:
        beside = Request("text", tuple(range(10, 30)), 40)
        chunked = engine.run([beside, request])["a"]
        cached = engine.run([request])["a"]
    assert cached[0].cached_tokens > request.media[-1].start
    assert scores(chunked) == scores(cached) == scores(whole)


def test_a_prefix_hit_ends_at_the_first_image_that_differs(model):
    others = [IMAGES[0], random_image(*IMAGES[1].size, seed=2)]
    first, second = model.request(IMAGES), model.request(others)
    assert first.prompt_ids == second.prompt_ids
    differs = next(a.start for a, b in zip(first.media, second.media, strict=True) if a != b)
    with model.engine() as engine:
        before = engine.run([replace(first, snapshot_positions=(32,))])["a"]
        after = engine.run([second])["a"]
    assert 0 < after[0].cached_tokens <= differs
    assert scores(after) != scores(before)
    model.assert_answers(others, after)


def test_the_disk_cache_keeps_apart_images_that_were_normalized_differently(folder_of, tmp_path):
    def cached_tokens(**processor):
        model = Model(folder_of("idefics3"), **processor)
        with model.engine(kv_cache_dir=str(tmp_path)) as engine:
            return engine.run([model.request(IMAGES)])["a"][0].cached_tokens

    assert cached_tokens() == cached_tokens(image_mean=[0.1, 0.2, 0.3]) == 0 < cached_tokens()


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_prefix_hit_may_end_inside_an_image(folder_of, name):
    model = Model(folder_of(name))
    request = model.request(IMAGES[:1])
    (item,) = request.media
    with model.engine() as engine:
        size = engine.executor.capacity.block_size
        shift = (size // 2 - item.end) % size  # so that the last whole block ends in the image
        ids = (5,) * shift + request.prompt_ids[: item.end + 2]
        request = replace(request, prompt_ids=ids, media=(replace(item, start=item.start + shift),), max_tokens=3)
        first, again = (engine.run([request])["a"] for _ in range(2))
    assert request.media[0].start < again[0].cached_tokens < request.media[0].end
    assert scores(again) == scores(first)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 100}}),
        ("idefics3", {"size": {"longest_edge": 30}}),
        ("qwen3_vl", {"size": {"shortest_edge": 70 * 256, "longest_edge": 72 * 256}}),
        ("qwen3_5", {"min_pixels": 512, "max_pixels": 2048}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}),
        ("gemma4-large", {"max_soft_tokens": 140}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_processor_kwargs_mean_what_they_do_in_transformers(folder_of, name, options):
    model = Model(folder_of(name), **options)
    assert model.request(IMAGES).prompt_ids != Model(folder_of(name)).request(IMAGES).prompt_ids
    for image in (*IMAGES, random_image(600, 3)):
        model.assert_pixels(image)
    with model.engine() as engine:
        model.assert_answers(IMAGES, engine.run([model.request(IMAGES)])["a"])


def test_wrong_processor_kwargs_are_refused_and_unknown_ones_are_named(folder_of, caplog):
    for name, options in [("gemma4-small", {"max_soft_tokens": 100}), ("qwen3_5", {"max_pixels": 10**9})]:
        with pytest.raises(StartupError, match=f"--mm-processor-kwargs: .*{next(iter(options))}"):
            Model(folder_of(name), **options)
    Model(folder_of("qwen3_5"), fps=2)
    assert "fps has no effect" in caplog.text


def test_qwen_scales_large_images_down_unless_the_operator_allows_more(folder_of, tmp_path):
    shutil.copytree(folder_of("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "preprocessor_config.json", size={"shortest_edge": 1024, "longest_edge": 1 << 24})
    image = random_image(800, 640)
    assert Model(tmp_path).encoder.process(image)[0].length == 1280
    assert Model(tmp_path, max_pixels=1 << 20).encoder.process(image)[0].length == 2000
    with pytest.raises(InvalidRequestError, match="200 times"):
        Model(tmp_path).encoder.process(random_image(402, 2))


def test_qwen3_vl_experts_may_be_stored_either_way_round(folder_of, tmp_path):
    shutil.copytree(folder_of("qwen3_vl_moe"), tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, lambda name, each: each.mT.contiguous() if ".experts." in name else each)
    model = Model(tmp_path)
    with model.engine() as engine:
        Model(folder_of("qwen3_vl_moe")).assert_answers(IMAGES, engine.run([model.request(IMAGES)])["a"])


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4-small"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", resample="best"), "resample must be"),
        (lambda folder: edit_tensors(folder, lambda name, each: None if "vis" in name else each), "it lacks vis"),
    ],
    ids=["no-processor", "bad-processor", "no-tower"],
)
def test_a_model_whose_tower_cannot_be_used_still_serves_text(folder_of, tmp_path, caplog, name, damage, reason):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    damage(tmp_path)
    model, request = Model(folder_of(name)), Request("a", tuple(range(10, 30)), 3, logprobs=5)
    with model.engine() as whole, model.engine(model=str(tmp_path)) as engine:
        assert scores(engine.run([request])["a"]) == scores(whole.run([request])["a"])
    assert "is served without images" in caplog.text
    assert reason in caplog.text


def test_int8_weights_still_tell_images_apart(model):
    def answer(engine, images):
        """The logprobs of the text after the images."""
        request = model.request(images, max_tokens=1, prompt_logprobs=0)
        return np.array([each.logprob for each in engine.run([request])["a"][0].prompt_logprobs[-30:]])

    others = [random_image(*image.size, seed=7) for image in IMAGES]
    with model.engine() as exact, model.engine(dtype="auto") as engine:
        change, expected = (answer(each, IMAGES) - answer(each, others) for each in (engine, exact))
    assert np.corrcoef(change, expected)[0, 1] > 0.7


@pytest.mark.parametrize(
    ("name", "layout", "matrices"), [("qwen3_vl", "awq", r"_proj\.weight"), ("gemma3", "fp8", r"(_proj|fc.)\.weight")]
)
def test_a_quantized_checkpoint_takes_images(folder_of, tmp_path, name, layout, matrices):
    """Gemma's tower is quantized too, and Qwen's is not."""
    quantized, plain = (shutil.copytree(folder_of(name), tmp_path / kind) for kind in ("quantized", "plain"))
    rewrite, config = LAYOUTS[layout]
    meant = quantize_as_stored(quantized, {matrices: rewrite}, config)
    edit_tensors(plain, lambda name, _: torch.tensor(meant[name]))
    with (model := Model(quantized)).engine() as engine:
        Model(plain).assert_answers(IMAGES, engine.run([model.request(IMAGES, max_tokens=2)])["a"], tolerance=0.03)


def test_an_adapter_applies_to_the_language_model_of_an_image_request(folder_of, tmp_path, caplog):
    model = Model(folder_of("idefics3"))
    network = AutoModelForImageTextToText.from_pretrained(model.folder, dtype=torch.float32)
    torch.manual_seed(0)
    network = get_peft_model(network, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    network.save_pretrained(tmp_path / "adapter")
    for name, parameter in network.named_parameters():
        if "vision_model" in name and "lora_B" in name:
            parameter.data.zero_()
    network.merge_and_unload().save_pretrained(merged := shutil.copytree(model.folder, tmp_path / "merged"))
    settings = EngineSettings(**model.settings, enable_lora=True)
    config = open_checkpoint(settings).config
    targets = {weight.name: weight.shape for weight in build_program(config).lora_targets}
    adapter = read_adapter("a", str(tmp_path / "adapter"), config, targets, 8)
    assert "changes the vision tower" in caplog.text
    with model.engine(enable_lora=True) as engine:
        Model(merged).assert_answers(IMAGES, engine.run([model.request(IMAGES, adapter=adapter)])["a"])


def test_an_mtp_head_does_not_change_the_answer_about_an_image(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3_5"), tmp_path / "model")
    tensors = load_file(MTP(tmp_path, "qwen3.5").folder / "model.safetensors")
    head = {name: each for name, each in tensors.items() if name.startswith("mtp.")}
    save_file(load_file(folder_of("qwen3_5") / "model.safetensors") | head, folder / "model.safetensors")
    with (model := Model(folder)).engine() as engine:
        assert engine.executor.drafter
        model.assert_answers(IMAGES, engine.run([model.request(IMAGES, max_tokens=12)])["a"])


def test_a_plan_counts_the_encoder_unless_it_is_left_out(folder_of):
    def plan(**options):
        settings = EngineSettings(**Model(folder_of("qwen3_5")).settings, **options)
        return plan_memory(read_model_spec(settings), settings, Hardware(memory=1 << 30))

    assert plan().encoder > plan(language_model_only=True).encoder == 0
    assert plan().capacity.blocks < plan(language_model_only=True).capacity.blocks


def test_random_weights_take_images(model):
    with model.engine(load_format="dummy", dtype="auto") as engine:
        assert engine.run([model.request(IMAGES)])["a"][-1].finish.reason == "length"


def test_an_encoder_takes_away_no_pipeline_stage(model):
    config = open_checkpoint(EngineSettings(**model.settings)).config
    assert max_stages(build_program(config)) == max_stages(build_program(replace(config, encoder=None)))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("qwen3_vl", "tensor_parallel_size"),
        ("qwen3_vl", "pipeline_parallel_size"),
        ("gemma4-small", "tensor_parallel_size"),
        ("gemma4-large", "pipeline_parallel_size"),
    ],
)
def test_images_work_on_several_ranks(folder_of, name, flag):
    model = Model(folder_of(name))
    with model.engine(**{flag: 2}, threads=1, max_num_batched_tokens=100, max_num_seqs=4) as engine:
        model.assert_answers(IMAGES, engine.run([model.request(IMAGES)])["a"])


def test_smolvlm_gives_the_tokens_of_transformers():
    folder = open_checkpoint(EngineSettings(model=SMOLVLM)).folder
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), "red")
    texts = ["<|im_start|>User:", "What shape is this?<end_of_utterance>\nAssistant:"]
    model = Model(folder, texts, size={"longest_edge": 512})
    with model.engine() as engine:
        events = engine.run([model.request([image], max_tokens=8)])["a"]
    model.assert_answers([image], events, tolerance=2e-3)
    assert "circle" in model.processor.tokenizer.decode(tokens(events)).lower()
