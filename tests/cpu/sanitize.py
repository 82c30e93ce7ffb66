"""Runs the native code under sanitizers: `python -m tests.cpu.sanitize`. Needs Linux and GCC.

Each sanitizer builds into a folder of its own, so the installed module stays as it is.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from octavo.backends.cpu import _native

ROOT = Path(__file__).parents[2]
SANITIZERS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
# The two files left out run only child processes.
TESTS = ["tests/cpu", "--ignore=tests/cpu/test_self_check.py", "--ignore=tests/cpu/test_cache_writing.py"]

_PYTEST_ON_MODULE = """
import importlib.util, os, sys
spec = importlib.util.spec_from_file_location("octavo.backends.cpu._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
del os.environ["LD_PRELOAD"]  # child processes load the installed module

import pytest
from octavo.backends.cpu import _native
assert _native.__file__ == sys.argv[1], _native.__file__
sys.exit(pytest.main(["--quiet", "--capture=sys", *sys.argv[2:]]))
"""


def run(*command, **options):
    if (done := subprocess.run(command, cwd=ROOT, check=False, **options)).returncode:
        sys.exit(f"{done.stdout or ''}{command[0]} failed with status {done.returncode}")
    return done.stdout


def build(folder, sanitize, isas, *, self_check):
    """The self-check and the module share a folder, and so the compiled kernels."""
    options = {"OCTAVO_SANITIZE": sanitize, "OCTAVO_ISAS": ";".join(isas), "OCTAVO_SELF_CHECK": int(self_check)}
    if not self_check:
        import nanobind

        options |= {"Python_EXECUTABLE": sys.executable, "nanobind_DIR": nanobind.cmake_dir()}
    quietly = {"stdout": subprocess.PIPE, "text": True}
    run("cmake", "-S", ROOT, "-B", folder, *(f"-D{name}={value}" for name, value in options.items()), **quietly)
    run("cmake", "--build", folder, "--parallel", "2", **quietly)


def run_tests(folder, runtime, tests):
    # The C++ library must be there from the start too, or the sanitizer cannot follow exceptions.
    preloaded = [
        run(os.environ.get("CXX", "c++"), f"-print-file-name={name}", stdout=subprocess.PIPE, text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    variables = {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python keeps memory until it exits; the self-check looks for leaks
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",  # its threads use locks that the sanitizer cannot see
    }
    (module,) = folder.glob("_native*.so")
    run(sys.executable, "-c", _PYTEST_ON_MODULE, module, *tests, env=os.environ | variables)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cpu.sanitize", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the self-check, on the best instruction set")
    parser.add_argument("--only", choices=SANITIZERS, help="address includes UBSan")
    parser.add_argument("--isas", nargs="+", help="default: all that this processor runs")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "sanitized")
    parser.add_argument("--tests", nargs=argparse.REMAINDER, default=TESTS, help="pytest's arguments")
    given = parser.parse_args()
    isas = given.isas or _native.instruction_sets()[: 1 if given.quick else None]
    folders = {name: given.folder.resolve() / name for name in ([given.only] if given.only else SANITIZERS)}
    with ThreadPoolExecutor() as pool:  # one file takes most of a build's time
        list(pool.map(lambda name: build(folders[name], SANITIZERS[name][0], isas, self_check=True), folders))
    for name, folder in folders.items():
        sanitize, runtime = SANITIZERS[name]
        print(f"-fsanitize={sanitize} on {', '.join(isas)}", flush=True)
        run(folder / "self_check")
        if not given.quick:
            build(folder, sanitize, isas, self_check=False)
            run_tests(folder, runtime, given.tests)


if __name__ == "__main__":
    main()
