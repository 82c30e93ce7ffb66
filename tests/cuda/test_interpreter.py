import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.timeout(2400)  # each is a whole suite, which takes minutes on an idle core


def interpret(config, *command):
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="they are collected directly")
def test_the_engine_under_the_interpreter(pytestconfig):
    interpret(pytestconfig, sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent / "interpreted"))


def rehearse(config, folder, arguments):
    """The outcome of each part."""
    interpret(config, "make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--report {folder}/out.json {arguments}")
    return {name: part["outcome"] for name, part in json.loads((folder / "out.json").read_text())["parts"].items()}


def test_the_whole_gpu_check_passes_its_rehearsal(pytestconfig, tmp_path):
    """This also runs each kernel against torch."""
    outcomes = rehearse(pytestconfig, tmp_path, "--minutes inf")
    assert [name for name, outcome in outcomes.items() if outcome != "passed"] == ["engine: running out of memory"]


def test_the_gpu_check_skips_measurements_once_its_time_is_up(pytestconfig, tmp_path):
    assert rehearse(pytestconfig, tmp_path, "--only roofline --minutes 0") == {"speed: roofline": "skipped"}
