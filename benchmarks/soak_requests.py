"""The soak test's requests for each model and protocol, and how their responses are read."""

import base64
import io
import json
import random
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tests.audio import recordings
from tests.support.vision import random_image

ROUTES = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "ollama": "/api/chat",
    "tgi": "/generate",
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcriptions": "/v1/audio/transcriptions",
}
_IMAGE_PROTOCOLS = ["chat", "responses", "anthropic", "ollama"]
_TEXT_PROTOCOLS = ["completions", *_IMAGE_PROTOCOLS, "tgi"]

_PREAMBLES = [
    "",
    "You are a patient teacher in a small town by the sea. You answer in plain words, and give an example. ",
    "The ferry leaves at nine, at noon and at five. The ferry takes bicycles, but the ferry takes no cars. " * 2,
]
_TASKS = ["Tell a story about", "List ten facts about", "Write a poem, with emoji, on", "Explain in French"]
_TOPICS = ["otters", "the ferry", "a café in Kyōto", "prime numbers", "bread", "the moon", "a lost key"]
_BOUNDARY = "a-boundary-that-no-recording-holds"


class BrokenAnswerError(Exception):
    pass


class Answer(NamedTuple):
    text: str
    usage: dict[str, int]  # the counts of tokens that the response gives, by their names in the record of usage


@dataclass(frozen=True)
class Ask(ABC):
    model: str
    protocol: str

    content_type = "application/json"
    can_stream = True

    def route(self, stream: bool) -> str:
        return "/generate_stream" if stream and self.protocol == "tgi" else ROUTES[self.protocol]

    def answer(self, content: bytes, stream: bool) -> Answer:
        try:
            if not stream:
                whole = json.loads(content)
                return Answer(self._whole(whole), _usage(whole))
            lines = [line.strip().removeprefix(b"data:").strip() for line in content.split(b"\n")]
            events = [json.loads(line) for line in lines if line.startswith(b"{")]
            parts, ended = self._streamed(events, b"[DONE]" in lines)
            if not ended:
                raise ValueError("the stream has no ending")
            return Answer("".join(parts), {name: count for event in events for name, count in _usage(event).items()})
        except (LookupError, TypeError, ValueError) as error:
            raise BrokenAnswerError(f"{error!r} in {content[-300:]!r}") from None

    def spoiled(self, stream: bool, draw: random.Random) -> bytes:
        """A body that must be refused."""
        if draw.random() < 0.6:
            return draw.choice(self._mistakes(draw)).body(stream)
        body = self.body(stream)
        wrong_types = b'{"model": "chat", "prompt": {}, "messages": 1, "input": 1, "inputs": 1}'
        return draw.choice([body[: draw.randrange(len(body) - 4)], b"[" * 5000, wrong_types])

    @abstractmethod
    def body(self, stream: bool) -> bytes: ...

    @abstractmethod
    def _mistakes(self, draw: random.Random) -> list["Ask"]: ...

    @abstractmethod
    def _whole(self, answer: Any) -> str: ...

    def _streamed(self, events: list[Any], done: bool) -> tuple[list[str], bool]:
        """The parts of the text, and whether the stream has its ending. This reads OpenAI's chat chunks."""
        return [choice["delta"].get("content") or "" for event in events for choice in event["choices"]], done


@dataclass(frozen=True)
class Generation(Ask):
    prompt: str
    tokens: int
    seed: int | None  # None is greedy
    image: bytes | None = field(default=None, repr=False)

    def body(self, stream: bool) -> bytes:
        sampling = {"temperature": 0} if self.seed is None else {"temperature": 0.9, "top_p": 0.95, "seed": self.seed}
        messages = [{"role": "user", **self._message()}]
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        fields: dict[str, Any]
        match self.protocol:
            case "completions":
                fields = {"prompt": self.prompt, "max_tokens": self.tokens, **sampling, **usage}
            case "chat":
                fields = {"messages": messages, "max_tokens": self.tokens, **sampling, **usage}
            case "anthropic":
                fields = {"messages": messages, "max_tokens": self.tokens, **sampling}
            case "responses":  # the store would grow, up to its own limit
                fields = {"input": messages, "max_output_tokens": self.tokens, "store": False, **sampling}
            case "ollama":
                fields = {"messages": messages, "options": {"num_predict": self.tokens, **sampling}}
            case _:
                parameters = {"max_new_tokens": self.tokens, "details": True, **({} if self.seed is None else sampling)}
                return json.dumps({"inputs": self.prompt, "parameters": parameters}).encode()
        return json.dumps({"model": self.model, "stream": stream, **fields}).encode()

    def _message(self) -> dict[str, Any]:
        if self.image is None:
            return {"content": self.prompt}
        data = base64.b64encode(self.image).decode()
        url, text = f"data:image/png;base64,{data}", {"type": "text", "text": self.prompt}
        match self.protocol:
            case "chat":
                return {"content": [{"type": "image_url", "image_url": {"url": url}}, text]}
            case "responses":
                return {"content": [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]}
            case "anthropic":
                source = {"type": "base64", "media_type": "image/png", "data": data}
                return {"content": [{"type": "image", "source": source}, text]}
            case _:
                return {"content": self.prompt, "images": [data]}

    def _mistakes(self, draw: random.Random) -> list[Ask]:
        mistakes: list[Ask] = [replace(self, prompt="far too long, " * draw.randrange(600, 20_000))]
        if self.protocol != "ollama":
            mistakes.append(replace(self, tokens=-7))
        if self.image:
            images = [self.image[: draw.randrange(1, len(self.image) // 2)], draw.randbytes(500)]
            mistakes += [replace(self, model="chat"), *(replace(self, image=image) for image in images)]
        return mistakes

    def _whole(self, answer: Any) -> str:
        match self.protocol:
            case "completions":
                parts = [answer["choices"][0]["text"]]
            case "chat":
                parts = [answer["choices"][0]["message"]["content"] or ""]
            case "responses":
                parts = [part["text"] for item in answer["output"] for part in item["content"]]
            case "anthropic":
                parts = [block["text"] for block in answer["content"]]
            case "ollama":
                parts = [answer["message"]["content"]]
            case _:
                parts = [answer["generated_text"]]
        return "".join(parts)

    def _streamed(self, events: list[Any], done: bool) -> tuple[list[str], bool]:
        match self.protocol:
            case "completions":
                return [choice["text"] for event in events for choice in event["choices"]], done
            case "chat":
                return super()._streamed(events, done)
            case "responses":
                parts = [event["delta"] for event in events if event["type"] == "response.output_text.delta"]
                return parts, events[-1]["type"] in ("response.completed", "response.incomplete")
            case "anthropic":
                parts = [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"]
                return parts, events[-1]["type"] == "message_stop"
            case "ollama":
                return [event["message"]["content"] for event in events], events[-1]["done"]
            case _:
                parts = [event["token"]["text"] for event in events if not event["token"]["special"]]
                return parts, events[-1]["generated_text"] is not None


@dataclass(frozen=True)
class Pooling(Ask):
    texts: tuple[str, ...]

    can_stream = False

    def body(self, stream: bool) -> bytes:
        fields = {"query": "the ferry", "documents": self.texts} if self.protocol == "rerank" else {"input": self.texts}
        return json.dumps({"model": self.model, **fields}).encode()

    def _mistakes(self, draw: random.Random) -> list[Ask]:
        return [replace(self, model="whisper"), replace(self, model="absent")]

    def _whole(self, answer: Any) -> str:
        return json.dumps(answer["results" if self.protocol == "rerank" else "data"])


@dataclass(frozen=True)
class Transcription(Ask):
    audio: bytes = field(repr=False)

    content_type = f"multipart/form-data; boundary={_BOUNDARY}"

    def body(self, stream: bool) -> bytes:
        fields = {'"model"': self.model.encode(), '"stream"': json.dumps(stream).encode(), '"seed"': b"1"}
        parts = [
            f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name={name}\r\n\r\n".encode() + value + b"\r\n"
            for name, value in (fields | {'"file"; filename="speech"': self.audio}).items()
        ]
        return b"".join(parts) + f"--{_BOUNDARY}--\r\n".encode()

    def _mistakes(self, draw: random.Random) -> list[Ask]:
        files = [b"", self.audio[:20], b"This is no recording. " * draw.randrange(1, 5000)]
        return [replace(self, model="chat"), *(replace(self, audio=file) for file in files)]

    def _whole(self, answer: Any) -> str:
        return str(answer["text"])

    def _streamed(self, events: list[Any], done: bool) -> tuple[list[str], bool]:
        return ["".join(super()._streamed(events, done)[0]).strip()], done


def _usage(event: Any) -> dict[str, int]:
    """The counts in a response or in one of its events, in any protocol."""
    holder = event.get("response") or event.get("message") or event
    counts = holder.get("usage") or event.get("details") or event
    names = {
        "prompt_tokens": ("prompt_tokens", "input_tokens", "prompt_eval_count", "input_length"),
        "completion_tokens": ("completion_tokens", "output_tokens", "eval_count", "generated_tokens"),
    }
    usage = {name: counts[alias] for name, aliases in names.items() for alias in aliases if alias in counts}
    if "cache_read_input_tokens" in counts:  # Anthropic's `input_tokens` leaves these out
        usage["prompt_tokens"] += counts["cache_read_input_tokens"]
    return usage


def make_asks(rounds: int, seed: int, spoken: bool) -> list[Ask]:
    """A round has each model in each of its protocols. Rounds are greedy and seeded in turn. Many share a prefix."""
    draw = random.Random(seed)

    def prompt(preambles: list[str]) -> str:
        return f"{draw.choice(preambles)}{draw.choice(_TASKS)} {draw.choice(_TOPICS)}. Begin:"

    asks: list[Ask] = []
    for index in range(rounds):
        for model, protocols in (("chat", _TEXT_PROTOCOLS), ("vision", _IMAGE_PROTOCOLS)):
            for protocol in protocols:
                text, image = (prompt(_PREAMBLES), None) if model == "chat" else (prompt(_PREAMBLES[:2]), _image(draw))
                tokens, sampling_seed = draw.choice([16, 32, 64, 96]), draw.randrange(1 << 30) if index % 2 else None
                asks.append(Generation(model, protocol, text, tokens, sampling_seed, image))
        for model, protocol in (("embedder", "embeddings"), ("reranker", "rerank")):
            asks.append(Pooling(model, protocol, tuple(prompt(_PREAMBLES[:2]) for _ in range(draw.randint(1, 5)))))
        asks.append(Transcription("whisper", "transcriptions", _audio(index, spoken)))
    return asks


def _image(draw: random.Random) -> bytes:
    image = random_image(draw.randint(20, 400), draw.randint(20, 400), draw.randrange(1 << 30))
    image.save(file := io.BytesIO(), draw.choice(["PNG", "JPEG", "WEBP", "GIF"]))
    return file.getvalue()


def _audio(index: int, spoken: bool) -> bytes:
    """Each format in turn. Every third has a long pause, and so two windows."""
    sentence = recordings.STORY.split(". ")[index % 10]
    sound = recordings.speech(sentence) if spoken else recordings.syllables(2, pitch=130 + index)
    if index % 3 == 2:
        return recordings.wav(sound, recordings.silence(30), sound)
    formats = list(recordings.FORMATS.values())
    return recordings.encoded(sound, *formats[index % len(formats)])
