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


def test_the_whole_gpu_check_passes_its_rehearsal(pytestconfig, tmp_path):
    """This also runs each kernel against torch."""
    interpret(pytestconfig, "make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--report {tmp_path}/report.json")
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert [name for name, part in parts.items() if part["outcome"] != "passed"] == ["engine: running out of memory"]
