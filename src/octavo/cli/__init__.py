"""The `octavo` command. A subcommand's module imports what it runs only when it runs, so that --help is quick."""

import difflib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from octavo import __version__
from octavo.cli import batch, bench, cache, client, gateway, quantize, serve, sizing
from octavo.cli.command import Command, UsageError
from octavo.cli.usage import command_help, overview
from octavo.core.errors import OctavoError

COMMANDS = (
    serve.SERVE,
    gateway.GATEWAY,
    client.CHAT,
    client.COMPLETE,
    batch.RUN_BATCH,
    quantize.QUANTIZE,
    cache.LIST,
    cache.PRUNE,
    *bench.COMMANDS,
    *sizing.COMMANDS,
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # numpy's BLAS would start a thread for each core as it loads, to compete with the kernels' own pool.
    if _command_of(words) is not quantize.QUANTIZE:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Libraries are heard only from warnings up.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale has no letters for
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(words)
        sys.stdout.flush()
    except OctavoError as error:
        logging.getLogger(__name__).debug("The error's origin", exc_info=True)
        print(f"octavo: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `octavo serve --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _run(words: list[str]) -> None:
    topics = [word.partition("=")[2] for word in words if word.partition("=")[0] in ("-h", "--help")]
    if words == ["cache"]:
        words = ["cache", "list"]
    if command := _command_of(words):
        if topics:
            print(command_help(command, topics[0]))
        else:
            command.run(command.read(words[len(command.name.split()) :]))
    elif words[:1] in (["-v"], ["--version"]):
        print(f"octavo {__version__}")
    elif topics or not words:
        print(overview(COMMANDS))
    else:
        names = [command.name for command in COMMANDS]
        has_subcommands = any(name.startswith(f"{words[0]} ") for name in names)
        typed = " ".join(words[:2]) if has_subcommands else words[0]
        similar = difflib.get_close_matches(typed, names, n=1, cutoff=0.75)
        remedy = f"did you mean {similar[0]}?" if similar else f"there are {', '.join(names)}"
        raise UsageError(f"{typed} is not a command; {remedy}")


def _command_of(words: list[str]) -> Command | None:
    dashed = [word.replace("_", "-") for word in words[:2]]
    return next((one for one in COMMANDS if one.name.split() == dashed[: len(one.name.split())]), None)
