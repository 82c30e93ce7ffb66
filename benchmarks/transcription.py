"""Whisper on a server beside faster-whisper (CTranslate2 in int8), on one file and on several at once.

Both decode greedily in English, on the same number of threads, and take turns. Each round has new espeak-ng speech,
so that no cache helps. With several files, faster-whisper is also run with several workers and in one batch.
"""

import asyncio
import random
import re
import shutil
import statistics
import subprocess
import tempfile
import time
import wave
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from benchmarks.harness import Server, make_parser, positive, print_table, serve
from octavo.bench.text import default_text
from octavo.core.platform import usable_cores
from octavo.loader.hub import resolve_model

RATE, WINDOW_SECONDS = 16_000, 30
WORDS_PER_MINUTE = 150


class Recording(NamedTuple):
    path: Path
    text: str
    seconds: float


def recordings(folder: Path, seconds: int) -> Iterator[Recording]:
    """Plain sentences in random order, in files of up to about this length."""
    sentences = re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){4,19}\.", " ".join(default_text().split()))
    unused: list[str] = []
    generator = random.Random(0)
    while True:
        words: list[str] = []
        while len(words) < (wanted := int(0.85 * seconds * WORDS_PER_MINUTE / 60) + 1):
            unused = unused or generator.sample(sorted(set(sentences)), len(set(sentences)))
            words += unused.pop().split()
        text, path = " ".join(words[:wanted]), folder / f"{generator.getrandbits(64)}.wav"
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", str(WORDS_PER_MINUTE), "-w", path, text], check=True)
        with wave.open(str(path)) as file:
            yield Recording(path, text, file.getnframes() / file.getframerate())


class Peer:
    def __init__(self, model: str, folder: Path, threads: int, workers: int) -> None:
        source = resolve_model(model, weights=True)
        TransformersConverter(str(source)).convert(str(folder), quantization="int8")
        for name in ("tokenizer.json", "preprocessor_config.json"):
            shutil.copy(source / name, folder)
        load = partial(WhisperModel, str(folder), "cpu", compute_type="int8")
        self._whole, self._split = load(cpu_threads=threads), load(cpu_threads=threads // workers, num_workers=workers)
        self._options: dict[str, Any] = {"language": "en", "beam_size": 1, "temperature": 0}

    def sequential(self, files: list[Recording]) -> list[str]:
        return [self._transcribe(self._whole, file) for file in files]

    def workers(self, files: list[Recording]) -> list[str]:
        with ThreadPoolExecutor(len(files)) as pool:
            return list(pool.map(partial(self._transcribe, self._split), files))

    def batched(self, files: list[Recording]) -> list[str]:
        """Its pipeline batches the parts of one recording, so the files are joined. Long ones are cut evenly."""
        sounds = [decode_audio(str(file.path)) for file in files]
        starts = [0, *accumulate(len(sound) / RATE for sound in sounds)]
        clips = [
            {"start": start, "end": end}
            for first, last in pairwise(starts)
            for start, end in pairwise(np.linspace(first, last, 2 + int((last - first) // WINDOW_SECONDS)).tolist())
        ]
        segments, _ = BatchedInferencePipeline(self._whole).transcribe(
            np.concatenate(sounds), clip_timestamps=clips, batch_size=len(files), **self._options
        )
        texts = [""] * len(files)
        for segment in segments:
            texts[int(np.searchsorted(starts[1:-1], segment.start + 0.1))] += segment.text
        return texts

    def _transcribe(self, model: WhisperModel, file: Recording) -> str:
        """As octavo does, it writes timestamps only if it needs them to find the next window."""
        options = {"without_timestamps": file.seconds <= WINDOW_SECONDS, "condition_on_previous_text": False}
        return "".join(segment.text for segment in model.transcribe(str(file.path), **self._options | options)[0])


async def transcribe(server: Server, file: Recording) -> str:
    form = aiohttp.FormData({"language": "en"})
    form.add_field("file", file.path.read_bytes(), filename=file.path.name)
    async with server.http.post("/v1/audio/transcriptions", data=form, raise_for_status=True) as response:
        return str((await response.json())["text"])


def word_errors(spoken: str, written: str) -> tuple[int, int]:
    """The edit distance in words, and the number of spoken words."""
    wanted, got = (re.findall(r"[\w']+", text.lower()) for text in (spoken, written))
    row = list(range(len(got) + 1))
    for word in wanted:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(got):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1], len(wanted)


async def compare(
    server: Server, peers: dict[str, Callable[[list[Recording]], list[str]]], rounds: Iterable[list[Recording]]
) -> Iterable[dict[str, Any]]:
    """The first round is a warm-up."""
    speeds, errors, count = defaultdict(list), defaultdict(list), 0
    for number, files in enumerate(rounds):
        for name in ("octavo", *peers)[:: -1 if number % 2 else 1]:
            await asyncio.sleep(0.5)  # the other's threads spin for a while before they sleep
            began, count = time.perf_counter(), len(files)
            texts = (
                peers[name](files) if name in peers else await asyncio.gather(*map(partial(transcribe, server), files))
            )
            if number:
                speeds[name].append(sum(file.seconds for file in files) / (time.perf_counter() - began))
                errors[name] += map(word_errors, (file.text for file in files), texts)
    speed = {name: statistics.median(speeds[name]) for name in ("octavo", *peers)}
    return (
        {
            "engine": name,
            "files": count,
            "seconds of audio a second": speed[name],
            "against faster-whisper's best": speed[name] / max(speed[peer] for peer in peers),
            "word error rate, %": 100 * sum(wrong for wrong, _ in errors[name]) / sum(n for _, n in errors[name]),
        }
        for name in speed
    )


async def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(model="openai/whisper-base")
    parser.add_argument("--files", type=positive, default=8, help="at once (default: %(default)s)")
    parser.add_argument("--seconds", type=positive, default=28, help="of each file (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=usable_cores(), help="(default: %(default)s)")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(arguments.model, Path(folder, "model"), arguments.threads, min(arguments.threads, arguments.files))
        speech, rows = recordings(Path(folder), arguments.seconds), list[dict[str, Any]]()
        async with serve(arguments.model, [*flags, "--device", "cpu", "--threads", str(arguments.threads)]) as server:
            for count in sorted({1, arguments.files}):
                modes = [peer.sequential, peer.workers, peer.batched] if count > 1 else [peer.sequential]
                rounds = ([next(speech) for _ in range(count)] for _ in range(1 + arguments.rounds))
                rows += await compare(server, {f"faster-whisper, {mode.__name__}": mode for mode in modes}, rounds)
    print_table(rows)


if __name__ == "__main__":
    asyncio.run(main())
