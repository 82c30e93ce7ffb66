"""An image's first token beside Transformers, a repeated image, the stall of another stream, and the quality.

The engines take turns on the same threads, and each round has a new picture. Every time starts at the JPEG file.
"""

import asyncio
import base64
import io
import itertools
import statistics
import time
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.harness import Reply, Server, make_parser, positive, print_table, serve
from octavo.core.platform import usable_cores

QUESTION = "Describe this picture."
BACKGROUND_PROMPT = list(range(100, 132))


def picture(seed: int, width: int = 1024, height: int = 768) -> bytes:
    """Colored shapes on a noisy gradient, so that no two pictures share a tile."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(120, 240, (2, 2, 3), np.uint8)).resize((width, height))
    image = Image.fromarray(np.asarray(smooth) + random.integers(0, 16, (height, width, 3), np.uint8))
    draw = ImageDraw.Draw(image)
    for shape, color in zip((draw.ellipse, draw.rectangle, draw.ellipse), ("red", "blue", "green"), strict=True):
        left, top = random.integers(width * 2 // 3), random.integers(height * 2 // 3)
        shape((left, top, left + height // 3, top + height // 3), fill=color)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def content(file: bytes) -> list[dict[str, Any]]:
    url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]


class Reference:
    def __init__(self, model: str, dtypes: list[str]) -> None:
        self._processor = AutoProcessor.from_pretrained(model, backend="pil")
        self.networks = {
            name: AutoModelForImageTextToText.from_pretrained(model, dtype=getattr(torch, name)) for name in dtypes
        }

    @torch.inference_mode()
    def logprobs(self, name: str, file: bytes, answer: list[int]) -> np.ndarray:
        """For the answer's first token, and after each of its tokens."""
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        prompt = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        images, network = [[Image.open(io.BytesIO(file))]], self.networks[name]
        inputs = self._processor(text=[prompt], images=images, add_special_tokens=False, return_tensors="pt")
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer], dtype=torch.long)], 1)
        for key in {"attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, len(answer)), value=key == "attention_mask")
        logits = network(**inputs.to(network.dtype), logits_to_keep=len(answer) + 1).logits
        return logits[0].float().log_softmax(-1).numpy()


async def first_token(server: Server, file: bytes) -> float:
    return (await server.chat(content(file), 1)).first_token_seconds


async def longest_gaps(server: Server, file: bytes, tokens: int) -> tuple[float, float]:
    """Of a stream, before and while an image is processed. The stream starts again whenever it ends."""
    replies = [await server.complete(BACKGROUND_PROMPT, 32)]

    async def stream() -> None:
        while True:
            replies.append(Reply())
            await server.complete(BACKGROUND_PROMPT, tokens, replies[-1], temperature=1)

    background = asyncio.create_task(stream())
    while len(replies) < 2 or not replies[1].arrivals:
        await asyncio.sleep(0.01)
    await first_token(server, file)
    background.cancel()
    during = [*(arrival for reply in replies[1:] for arrival in reply.arrivals), time.perf_counter()]
    return float(np.diff(replies[0].arrivals).max(initial=0)), float(np.diff(during).max())


async def answer_logprobs(server: Server, file: bytes, tokens: int, vocabulary: int) -> tuple[list[int], np.ndarray]:
    """A greedy answer, and the whole distribution at each of its tokens."""
    body = {"messages": [{"role": "user", "content": content(file)}], "max_tokens": tokens, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": vocabulary, "return_tokens_as_token_ids": True}
    async with server.http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        steps = (await response.json())["choices"][0]["logprobs"]["content"]
    logprobs = np.full((len(steps), vocabulary), -100.0)
    for row, step in zip(logprobs, steps, strict=True):
        for each in step["top_logprobs"]:
            row[int(each["token"].removeprefix("token_id:"))] = each["logprob"]
    return [int(step["token"].removeprefix("token_id:")) for step in steps], logprobs


def kl(exact: np.ndarray, other: np.ndarray) -> str:
    return f"{(np.exp(exact) * (exact - other)).sum(1).mean():.5f}"


async def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--threads", type=positive, default=usable_cores(), help="of both engines (default: all)")
    parser.add_argument("--tokens", type=positive, default=16, help="compared for KL (default: %(default)s)")
    parser.add_argument("--bfloat16", action="store_true", help="also time that, which is very slow without AVX-512")
    arguments, flags = parser.parse_known_args()
    torch.set_num_threads(arguments.threads)
    dtypes = ["float32", "bfloat16"] if arguments.bfloat16 else ["float32"]
    reference, pictures = Reference(arguments.model, dtypes), map(picture, itertools.count())
    seconds: dict[str, list[float]] = {name: [] for name in ("octavo", "repeated", *reference.networks)}
    async with serve(arguments.model, ["--threads", str(arguments.threads), "--max-logprobs", "-1", *flags]) as server:
        for file in itertools.islice(pictures, 1 + arguments.rounds):  # the first round warms up
            for name in ("octavo", "repeated"):
                seconds[name].append(await first_token(server, file))
            for name in reference.networks:
                began = time.perf_counter()
                vocabulary = reference.logprobs(name, file, []).shape[1]
                seconds[name].append(time.perf_counter() - began)
        alone, meanwhile = await longest_gaps(server, next(pictures), 1000)
        answer, ours = await answer_logprobs(server, file, arguments.tokens, vocabulary)
    exact, *rounded = (reference.logprobs(name, file, answer[:-1]) for name in reference.networks)

    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    rows = [
        ("octavo", "octavo", kl(exact, ours)),
        ("octavo, the same image again", "repeated", None),
        ("Transformers, float32", "float32", None),
        *(("Transformers, bfloat16", "bfloat16", kl(exact, each)) for each in rounded),
    ]
    print_table(
        [
            {
                "engine": label,
                "first token, ms": 1000 * medians[name],
                "over octavo's": f"{medians[name] / medians['octavo']:.3f}",
                "KL from float32": divergence,
            }
            for label, name, divergence in rows
        ]
    )
    print(f"Another stream's longest gap: {1000 * alone:.0f} ms alone, {1000 * meanwhile:.0f} ms during an image")


if __name__ == "__main__":
    asyncio.run(main())
