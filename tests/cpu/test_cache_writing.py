"""What can befall a process while it writes the weight cache. Each start is a process of its own."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from octavo.backends.cpu.weight_cache import list_entries

_START = """
import os, resource, signal, sys
from octavo import LLM, SamplingParams
{mishap}
llm = LLM(sys.argv[1], device="cpu", threads=1)
answer = llm.generate("Once", SamplingParams(temperature=0, max_tokens=8, logprobs=0))[0].outputs[0]
print(answer.token_ids, answer.cumulative_logprob)
"""
_ROOM = 100_000
# The kernel takes the first bytes of the entry and refuses the rest, as it does when the disk fills.
_FULL_DISK = f"sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, ({_ROOM}, {_ROOM}))"
# At that very byte this signal ends the process, with no more chance to tidy up than SIGKILL gives.
_KILL = f"{_FULL_DISK}; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
_PAUSE = """
def pause_before_publishing(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(".partial"):
        print("written", flush=True)
        input()
sys.addaudithook(pause_before_publishing)
"""


def start(model, mishap=""):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", _START.format(mishap=mishap), model], text=True, **pipes)


def outcome(process, status=0):
    answer, log = process.communicate("\n")
    assert process.returncode == status, log
    return answer, log


@pytest.fixture(scope="module")
def undisturbed(tiny_llama, tmp_path_factory):
    """The answer, and the bytes of the entry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTAVO_CACHE_DIR", str(folder := tmp_path_factory.mktemp("undisturbed")))
        answer, _ = outcome(start(tiny_llama))
    (entry,) = (folder / "weights").iterdir()
    return answer, entry.read_bytes()


def test_a_full_disk_is_only_a_warning_and_keeps_no_space(tiny_llama, cache, undisturbed):
    answer, log = outcome(start(tiny_llama, _FULL_DISK))
    assert answer == undisturbed[0]
    assert "cannot be cached" in log
    assert not list(cache.iterdir())


def test_what_a_kill_leaves_is_never_read_and_goes_with_the_next_start(tiny_llama, cache, undisturbed):
    outcome(start(tiny_llama, _KILL), status=-signal.SIGXFSZ)
    assert [path.stat().st_size for path in cache.iterdir()] == [_ROOM]
    assert [(entry.size, entry.usable) for entry in list_entries(cache)] == [(_ROOM, False)]
    answer, _ = outcome(start(tiny_llama))
    assert (answer, *(path.read_bytes() for path in cache.iterdir())) == undisturbed


def test_two_that_pack_the_same_model_at_once_leave_one_whole_entry(tiny_llama, cache, undisturbed):
    with ExitStack() as running:
        processes = []
        for _ in range(2):
            processes.append(running.enter_context(start(tiny_llama, _PAUSE)))
            assert processes[-1].stdout.readline() == "written\n"
        assert len(list(cache.glob("*.partial"))) == 2
        for process in processes:
            answer, log = outcome(process)
            assert (answer, "cannot be cached" in log) == (undisturbed[0], False)
    assert [path.read_bytes() for path in cache.iterdir()] == [undisturbed[1]]
