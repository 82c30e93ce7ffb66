"""Models that take images, against Transformers and its Pillow processors."""

import hashlib
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from octavo.config.settings import EngineSettings
from octavo.core.media import MediaItem
from octavo.core.request import Request
from octavo.distributed import open_executor
from octavo.engine.core import EngineCore
from octavo.loader import open_checkpoint
from tests.support import vision
from tests.support.vision import random_image

MODELS = {
    "idefics3": vision.write_smolvlm,
}
IMAGES = [random_image(150, 97), random_image(60, 170, seed=1)]
TEXTS = ["Compare this picture, which comes first, ", " with that one: ", " and name the block of code. " * 4]


class Model:
    def __init__(self, folder, **processor):
        self.folder = folder
        self.settings = {"model": str(folder), "dtype": "float32", "max_model_len": 1024, "device": "cpu"}
        self.settings |= {"mm_processor_kwargs": processor} if processor else {}
        self.encoder = open_checkpoint(EngineSettings(**self.settings)).config.encoder
        self.processor, self.options = AutoProcessor.from_pretrained(folder, backend="pil"), processor

    def prompt(self, images):
        return self.encoder.marker.join(TEXTS[-len(images) - 1 :])

    def inputs(self, images):
        options = {"add_special_tokens": False, "return_tensors": "pt"} | self.options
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

    def assert_answers(self, images, events, tolerance=2e-4):
        """The greedy tokens and the likeliest logprobs at each step are those of Transformers."""
        network = AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation="eager"
        )
        scores = [each for event in events for each in event.logprobs or ()]
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        expected = network.generate(**self.inputs(images), max_new_tokens=len(scores), **options)
        assert events[-1].finish.reason == "length"
        for own, logits in zip(scores, expected.logits, strict=True):
            theirs = logits[0].log_softmax(-1).numpy()[list(own.top_ids)]
            np.testing.assert_allclose(own.top_logprobs, theirs, atol=tolerance)
        assert tokens(events) == expected.sequences[0, -len(scores) :].tolist()


def tokens(events):
    return [token for event in events for token in event.token_ids]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return Model(MODELS[request.param](tmp_path_factory.mktemp("vision")))


def test_two_images_give_the_logits_of_transformers(model):
    request = model.request(IMAGES)
    assert list(request.prompt_ids) == model.inputs(IMAGES)["input_ids"][0].tolist()
    with model.engine() as engine:
        model.assert_answers(IMAGES, engine.run([request])["a"])
