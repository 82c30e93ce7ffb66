"""A real Ray cluster of one node, which stays on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def local_ray(cpus):
    """Gives the head's pid, and the variables that join a process to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Not in pytest's folders, whose paths are too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, a head queries the clouds' metadata addresses even with its usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray to the loopback address
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "disabled",
        }
        flags = (
            f"--head --block --port {port} --num-cpus {cpus} --include-dashboard false --object-store-memory {10**8}"
        )
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *flags.split()]
        environment = os.environ | variables | {"HOME": home, "RAY_prestart_worker_first_driver": "0"}
        log = Path(home, "log")
        with log.open("w") as file:
            head = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None, log.read_text()
                time.sleep(0.1)
            yield head.pid, variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()
