"""Each benchmark runs to its end on the tiny model. No figure is judged."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import Names, Reply, make_parser, percentile
from tests.loader.editing import edit_config
from tests.support.vision import write_smolvlm


def table(name, *flags):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, flags)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_throughput(tiny_llama):
    rows = table("throughput", "--model", tiny_llama, "--rounds", 1, "--workloads", "rag-cached", "--threads", 1)
    assert [row["workload"] for row in rows] == ["rag-cached"]
    assert float(rows[0]["peak memory, GB"]) > 0


def test_images(tmp_path):
    rows = table(
        "images", "--model", write_smolvlm(tmp_path), "--bfloat16", "--rounds", 1, "--tokens", 4, "--threads", 1
    )
    assert len(rows) == 4 and 0 <= float(rows[0]["KL from float32"]) < 1


def test_workloads_take_commas_and_spaces():
    parser = make_parser("")
    parser.add_argument("--workloads", action=Names, known="abc")
    for words in (["a,b", "c"], ["a", "b", "c"], ["a, b,c"], ["all"]):
        assert parser.parse_args(["--workloads", *words]).workloads == ["a", "b", "c"]
    with pytest.raises(SystemExit):
        parser.parse_args(["--workloads", "a,d"])


def test_steady_streams(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_config(folder, max_position_embeddings=32768)  # so that the streams outlast the prompt on any machine
    rows = table("steady", "--model", folder, "--rounds", 1, "--stream-tokens", 30000, "--threads", 1)
    assert any("ITL" in row[""] and "longest" in row[""] for row in rows)


def test_speculation(tiny_llama):
    rows = table("speculation", "--model", tiny_llama, "--rounds", 1, "--max-tokens", 24, "--threads", 1)
    assert [row["same text"] for row in rows] == ["yes"] * 10


def test_structured(tiny_llama):
    rows = table("structured", "--model", tiny_llama, "--rounds", 1, "--max-tokens", 24, "--threads", 1)
    assert [row["output"] for row in rows] == ["free", "JSON schema", "regex"]


def test_batches(tiny_llama):
    sizes = ("--requests", 3, "--prompt-tokens", 16, "--output-tokens", 4, "--batch-seconds", 0.2, "--lines", 5000)
    rows = table("batches", "--model", tiny_llama, "--rounds", 1, *sizes, "--threads", 1)
    assert [row["load"] for row in rows] == [
        "interactive",
        "interactive and a batch",
        "a batch",
        "the same lines as requests",
    ]


def test_startup(tiny_llama):
    rows = table("startup", "--model", tiny_llama, "--rounds", 1, "--threads", 1)
    assert [row["Start"] for row in rows] == ["First", "Later (median)"]


def test_tuning(tiny_llama):
    chosen, *others = table("tuning", "--model", tiny_llama, "--rounds", 1, "--rows", 1, 20)
    assert chosen["batch of 20"].endswith(" ms")
    assert len(others) == 12 and all(float(row["batch of 1"]) > 0 for row in others)


def test_overhead():
    rows = table("overhead", "--steps", 3)
    assert (rows[-1]["running"], rows[-1]["waiting"]) == ("1000", "10000")


def test_an_itl_counts_if_it_overlaps_the_interval():
    assert Reply(arrivals=[0, 1, 3, 7, 15]).itls(2, 4) == [2, 4]


def test_percentiles_go_by_nearest_rank():
    assert [percentile(range(20, 0, -1), percent) for percent in (50, 95, 96)] == [10, 19, 20]
