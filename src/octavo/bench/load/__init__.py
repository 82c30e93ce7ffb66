"""The load tester: a client of any server with OpenAI's API.

    endpoint = await discover(Endpoint(base_url=url, api_key=key, header=("X-Team=a",)))
    source = PromptSource(PromptSettings(input_len=128, output_len=64), Vocabulary.for_endpoint(endpoint))
    result = await run_load(endpoint, source.take(100), LoadSettings(request_rate=4))
    sweep = await run_sweep(endpoint, source, Targets(itl_ms=80))

Run these on uvloop. The settings are in `octavo.bench.load_settings` too, which is quick to import.
"""

from octavo.bench.load.connection import discover
from octavo.bench.load.files import write_result
from octavo.bench.load.prompts import PromptSource
from octavo.bench.load.records import Prompt, Record
from octavo.bench.load.result import Result
from octavo.bench.load.run import run_load
from octavo.bench.load.stages import Stage, Sweep
from octavo.bench.load.stream import stream
from octavo.bench.load.sweep import run_sweep
from octavo.bench.load.vocabulary import Vocabulary
from octavo.bench.load_settings import Endpoint, LoadSettings, PromptSettings, SweepSettings, Targets

__all__ = [
    "Endpoint",
    "LoadSettings",
    "Prompt",
    "PromptSettings",
    "PromptSource",
    "Record",
    "Result",
    "Stage",
    "Sweep",
    "SweepSettings",
    "Targets",
    "Vocabulary",
    "discover",
    "run_load",
    "run_sweep",
    "stream",
    "write_result",
]
