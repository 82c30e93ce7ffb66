"""Whole decode steps on the CPU, with the tuning that a start chose and with each other value of each setting.

A start times only matmuls, and briefly. This shows whether its choice holds for whole steps on this processor.
A small model is not tuned, and gets the defaults. Some values change nothing for some instruction sets or batches.
"""

import argparse
import random
import sys
import time
from statistics import median

import numpy as np

from benchmarks.harness import DEFAULT_MODEL, positive, print_table
from octavo.backends.cpu.executor import Machines, shared_thread_pools
from octavo.config.settings import EngineSettings
from octavo.core.batch import ForwardBatch, full_block_table_updates, state_slots_in_place
from octavo.core.executor import Capacity
from octavo.engine.startup import load_model

CONTEXT = 64  # tokens before each row
VALUES = {
    "streams": (1, 2, 4),
    "ahead": (0, 1024, 2048, 4096, 8192),
    "block_streams": (1, 2, 4),
    "tile_rows": (4, 8, 12),
    "streamed_rows": (2, 4, 12),
}


def decode_batch(capacity: Capacity, rows: int) -> ForwardBatch:
    blocks = (CONTEXT // capacity.block_size + 1) * len(capacity.windows)
    if rows > (most := min(capacity.sequences, capacity.blocks // blocks)):
        sys.exit(f"a batch holds at most {most} sequences here, not {rows}: lower --rows")
    tables = full_block_table_updates(np.arange(rows * blocks, dtype=np.int32).reshape(rows, blocks))
    starts, lengths = np.full(rows, CONTEXT, np.int32), np.ones(rows, np.int32)
    indices = np.arange(rows, dtype=np.int32)  # as the tokens, and as the rows that need logits
    states = state_slots_in_place(starts, lengths) if capacity.states else (None, None)
    return ForwardBatch(indices, starts, lengths, *tables, indices, state_reads=states[0], state_writes=states[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="(default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=40, help="repetitions (default: %(default)s)")
    parser.add_argument(
        "--rows", type=positive, nargs="+", default=[1, 3, 5, 10, 20], help="batch sizes (default: %(default)s)"
    )
    arguments = parser.parse_args()
    machines: Machines = {}
    with shared_thread_pools(machines):
        _, executor = load_model(EngineSettings(model=arguments.model, device="cpu", speculation=False))
    [((isa, threads), runtime)] = machines.items()
    batches = {rows: decode_batch(executor.capacity, rows) for rows in arguments.rows}
    chosen = runtime.tuning
    choices = {"chosen": chosen} | {
        f"{name}={value}": chosen | {name: value}
        for name, values in VALUES.items()
        for value in values
        if value != chosen[name]
    }
    table: dict[str, dict[str, object]] = {name: {"tuning": name} for name in choices}
    for rows, batch in batches.items():
        times = {name: list[float]() for name in choices}
        for _ in range(arguments.rounds):
            for name in random.sample(list(choices), len(choices)):
                runtime.tuning = choices[name]
                began = time.perf_counter()
                executor.submit(batch)
                times[name].append(time.perf_counter() - began)
        for name, own in times.items():
            # A ratio within each round, since the machine's speed drifts between rounds.
            table[name][f"batch of {rows}"] = median(np.divide(own, times["chosen"]))
        table["chosen"][f"batch of {rows}"] = f"{1000 * median(times['chosen']):.1f} ms"
    print(f"{arguments.model} on {threads} threads of {isa}: step times relative to the chosen {chosen}\n")
    print_table(list(table.values()))


if __name__ == "__main__":
    main()
