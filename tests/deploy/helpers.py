import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/octavo"


def needs(program):
    return pytest.mark.skipif(not (shutil.which(program) or os.environ.get("CI")), reason=f"{program} is not installed")


def helm(*words, values=None):
    """Only commands that need no cluster."""
    return subprocess.run(
        ["helm", *map(str, words), CHART, "--values", "-"],
        input=json.dumps(values or {}),
        env=os.environ | {"KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
    )


def render(values=None):
    """The chart's objects, by kind and name."""
    result = helm("template", "llm", "--namespace", "models", values=values)
    assert result.returncode == 0, result.stderr
    objects = {}
    for one in filter(None, yaml.safe_load_all(result.stdout)):
        assert objects.setdefault(one["kind"], {}).setdefault(one["metadata"]["name"], one) is one
    return objects


def final_stage(dockerfile):
    """The arguments of each instruction after the last FROM."""
    instructions = {}
    for line in (ROOT / dockerfile).read_text().rpartition("\nFROM ")[2].splitlines()[1:]:
        if not line.startswith("#"):
            name, _, arguments = line.partition(" ")
            instructions.setdefault(name, []).append(arguments)
    return instructions


def entry_point(dockerfile="Dockerfile"):
    return json.loads(final_stage(dockerfile)["ENTRYPOINT"][0])


def image_variables(dockerfile="Dockerfile"):
    pairs = (word.split("=", 1) for line in final_stage(dockerfile)["ENV"] for word in shlex.split(line))
    return {name: text for name, text in pairs if name != "PATH"}


def health_check(dockerfile="Dockerfile"):
    """With the repository's path for the file that the image copies."""
    stage = final_stage(dockerfile)
    sources = {target: str(ROOT / source) for *_, source, target in map(str.split, stage["COPY"])}
    return [sources.get(word, word) for word in json.loads(re.search(r"CMD (.*)", stage["HEALTHCHECK"][0])[1])]
