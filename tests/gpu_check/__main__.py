"""Tests and measures the NVIDIA backend. With TRITON_INTERPRET=1 it rehearses, and its figures mean nothing."""

import argparse
import importlib.metadata
import json
import multiprocessing
import platform
import sys
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

try:
    import torch

    from octavo.backends.cuda.gpu import find_gpu
    from tests.gpu_check import parts
except ModuleNotFoundError as missing:
    sys.exit(f'the GPU check needs {missing.name}: run `pip install ".[cuda]"`, or name another Python in PYTHON')
from octavo.core.errors import StartupError
from octavo.core.platform import usable_cores

_REPORT_VERSION = 1
_PART_BYTES = 6 << 30  # of the card's memory, for one test


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"), help="where to write the results")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run the parts whose names hold one")
    parser.add_argument("--minutes", type=float, default=8, help="skip the measurements that would end later")
    arguments = parser.parse_args()
    names = [name for name in parts.PARTS if any(text.lower() in name.lower() for text in arguments.only)]
    if not names:
        parser.error(f"no part's name contains {' or '.join(arguments.only)}")
    began = time.monotonic()
    try:
        gpu = find_gpu()
    except StartupError as error:
        parser.exit(1, f"{error}\n")

    results, machine = {}, _machine(gpu)
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    for name, result in _results(gpu, names, began + 60 * arguments.minutes):
        results[name] = result
        print(f"{result['outcome']:8}{name} ({result['seconds']} s) {result.get('reason', '')}".rstrip())
        for label, value in result.get("figures", {}).items():
            print(f"{'':12}{label}: {value}")
        sys.stdout.flush()
        # After every part, so that a card that hangs loses only the rest.
        passed = len(results) == len(names) and all(entry["outcome"] != "failed" for entry in results.values())
        summary = {"version": _REPORT_VERSION, "passed": passed, "seconds": round(time.monotonic() - began)}
        arguments.report.write_text(json.dumps(summary | {"machine": machine, "parts": results}, indent=2) + "\n")
    print(f"{'Passed' if passed else 'FAILED'} in {summary['seconds']} s. The report is in {arguments.report}")
    return 0 if passed else 1


def _results(gpu, names, deadline):
    """Tests spend their time compiling, so they run side by side. Each measurement then has the machine to itself."""
    measurements = [name for name in names if name.startswith("speed")]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([parts.__name__])

    def run_apart(name):
        """In a process of its own, since a bad memory access spoils every later launch."""
        with ProcessPoolExecutor(1, context) as process:
            try:
                return name, process.submit(parts.run, name).result()
            except BrokenExecutor:
                return name, {"outcome": "failed", "reason": "its process died", "seconds": 0}

    with ThreadPoolExecutor(max(min(usable_cores(), gpu.free_memory() // _PART_BYTES), 1)) as threads:
        for done in as_completed([threads.submit(run_apart, name) for name in names if name not in measurements]):
            yield done.result()
    longest = 0
    for name in measurements:
        if time.monotonic() + longest > deadline:
            yield name, {"outcome": "skipped", "reason": "no time is left: use --only or --minutes", "seconds": 0}
        else:
            result = parts.run(name)
            longest = max(longest, result["seconds"])
            yield name, result


def _machine(gpu):
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in ("torch", "triton", "transformers"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return {"card": gpu.name, "capability": gpu.capability, "memory GB": round(gpu.memory / 1e9, 1), **versions}


if __name__ == "__main__":
    sys.exit(main())
