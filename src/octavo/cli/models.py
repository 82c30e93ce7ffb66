"""`octavo pull`, `list`, `rm` and `run`: Ollama's commands, over the Hugging Face cache."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from octavo.cli.cache import print_table
from octavo.cli.client import ChatSettings, ClientSettings, ResponseSettings, chat
from octavo.cli.command import Command, ParsedArgs, UsageError
from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings, setting
from octavo.core.io_utils import format_size


@dataclass(frozen=True, kw_only=True)
class ListSettings:
    download_dir: str | None = setting(
        None, "the folder for downloads (default: the Hugging Face cache)", group="models"
    )


@dataclass(frozen=True, kw_only=True)
class RemoveSettings(ListSettings):
    names: tuple[str, ...] = setting((), "Hugging Face names: owner/model, or owner/model:Q4_K_M for a GGUF file")

    def require_names(self) -> tuple[str, ...]:
        if not self.names:
            raise UsageError("no model was given: name one, such as HuggingFaceTB/SmolLM2-360M-Instruct")
        return self.names


@dataclass(frozen=True, kw_only=True)
class PullSettings(RemoveSettings):
    hf_token: str | None = setting(None, "a token for private and gated models (default: $HF_TOKEN)", secret=True)
    force: bool = setting(False, "download a model even if it is too large for this machine's memory")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    prompt: str | None = setting(None, "answer this one prompt and exit", group="chat")


def run_pull(args: ParsedArgs) -> None:
    from octavo.engine.model_store import pull

    given = args[PullSettings]
    for name in given.require_names():
        settings = EngineSettings(model=name, download_dir=given.download_dir, hf_token=given.hf_token)
        pull(settings, "no" if given.force else "at 4 bits")
        print(f"Pulled {name}")


def run_list(args: ParsedArgs) -> None:
    from octavo.loader.hub_cache import list_models

    rows = [("NAME", "FORMAT", "SIZE", "MODIFIED")]
    for model in list_models(args[ListSettings].download_dir):
        modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(model.modified))
        rows.append((str(model.name), model.format, format_size(model.size), modified))
    print_table(rows)


def run_remove(args: ParsedArgs) -> None:
    from octavo.engine.model_store import remove

    for name in args[RemoveSettings].require_names():
        remove(name, args[RemoveSettings].download_dir)
        print(f"Removed {name}")


def run_model(args: ParsedArgs) -> None:
    from octavo.engine.model_store import pull
    from octavo.engine.startup import check_settings
    from octavo.loader.speculation import is_downloaded

    if "log_level" not in args.origins:  # the server's log would interrupt the conversation
        logging.getLogger("octavo").setLevel(logging.WARNING)
    engine, prompt, response = args[EngineSettings], args[RunSettings].prompt, args[ResponseSettings]
    if not (check_settings(engine) or engine.load_format == "dummy" or is_downloaded(engine)):
        pull(engine, "as set", command="run")
    if prompt is None and not sys.stdin.isatty() and not (prompt := sys.stdin.read().strip()):
        raise UsageError("the input is empty: give a prompt after the model, or run this at a terminal")
    with _private_server(engine) as socket:
        client = ClientSettings(quick=prompt, max_tokens=response.max_tokens, stats=response.stats)
        chat(client, args[ChatSettings].system_prompt, socket)


@contextmanager
def _private_server(engine: EngineSettings) -> Iterator[str]:
    """Serves the model on a Unix socket that only this user can open, and yields its path."""
    from octavo.distributed.replicas import private_folder
    from octavo.server.api_server import ApiServer

    def serve() -> None:
        try:
            server.run()
            exited.set_result(None)
        except BaseException as error:
            exited.set_exception(error)

    exited: Future[None] = Future()
    with private_folder() as folder:
        server = ApiServer(engine, ServerSettings(uds=(socket := f"{folder}/run.sock"), request_log="off"))
        thread = threading.Thread(target=serve, name="octavo-server", daemon=True)
        thread.start()
        try:
            while not server.ready.wait(0.05):
                if exited.done():
                    exited.result()
            yield socket
        finally:
            server.stop()
            thread.join()


_NAMES = ("names",)
RUN = Command(
    "run",
    "MODEL [PROMPT] [flags]",
    "chat with a model in the terminal, downloading it if necessary",
    (EngineSettings, RunSettings, ChatSettings, ResponseSettings),
    run_model,
    positionals=("model", "prompt"),
)
PULL = Command("pull", "MODEL ... [flags]", "download or update models", (PullSettings,), run_pull, positionals=_NAMES)
LIST = Command("list", "[flags]", "list the downloaded models", (ListSettings,), run_list)
REMOVE = Command("rm", "MODEL ... [flags]", "remove downloaded models", (RemoveSettings,), run_remove, {}, _NAMES)
