import logging
import subprocess
import sys
from dataclasses import replace

from octavo.metrics.log import LoggingStatLogger
from tests.engine.fake import request, start


def logged(caplog):
    caplog.set_level(logging.INFO, "octavo.metrics")
    engine, fake = start({"speculation": False}, seconds=lambda *work: 0.5, blocks=100)
    engine.listeners.append(LoggingStatLogger(fake.device))
    return engine, fake


def test_a_busy_engine_logs_measured_figures_each_interval(caplog):
    engine, _ = logged(caplog)
    first = request("a", 40, 45)
    engine.run([first, replace(first, id="b")])
    assert len(caplog.messages) == 2
    assert caplog.messages[0] == (
        "Engine 000: Avg prompt throughput: 4.8 tokens/s, Avg generation throughput: 4.0 tokens/s, Running: 2 reqs, "
        "Waiting: 0 reqs, CPU KV cache usage: 6.0%, Prefix cache hit rate: 40.0%, KV waste: 10.4%"
    )


def test_short_bursts_log_once_an_interval_and_idle_time_does_not_dilute_the_rates(caplog):
    engine, fake = logged(caplog)
    for name, pause in enumerate((0, 1, 3600)):
        fake.now += pause
        engine.run([request(name, 10, 4)])
    assert len(caplog.messages) == 2
    assert all("generation throughput: 2.0 tokens/s, Running: 0 reqs" in line for line in caplog.messages)


SCRIPT = """
import logging, sys, time
from octavo.metrics import log_writer
logging.basicConfig(format="%(message)s")
log_writer.MAX_BUFFERED_BYTES = 10_000
with log_writer.non_blocking_logging():
    for number in range(5000):
        logging.warning("%099d", number)
    print("not blocked", flush=True)
    sys.stdin.readline()
    writer = logging.root.handlers[0].stream
    while writer._written_bytes < writer._queued_bytes:
        time.sleep(0.01)
    logging.warning("last")
"""


def test_a_log_that_nobody_reads_blocks_nothing_and_says_what_it_lost():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SCRIPT], text=True, **pipes) as process:
        assert process.stdout.readline() == "not blocked\n"
        *lines, last = process.communicate("go on\n")[1].splitlines()
    lost = sum(int(line.split()[0]) for line in lines if "missing" in line)
    numbers = [int(line) for line in lines if "missing" not in line]
    assert last == "last" and lost and len(numbers) + lost == 5000 and numbers == sorted(numbers)
