"""How throughput scales with replicas or pipeline stages of one core each, on the workload `crowd`. Linux only.

Unless the machine has a spare core, the gateway and this client compete with the replicas for CPU time.
"""

import argparse
import asyncio
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.harness import Prose, make_parser, positive, print_table, serve
from benchmarks.tensor_parallel import gigabytes_held
from benchmarks.throughput import SHAPES, run_round


async def measure(arguments: argparse.Namespace, flags: list[str]) -> list[dict[str, Any]]:
    count, allowed, prose = arguments.replicas, sorted(os.sched_getaffinity(0)), Prose(arguments.model)
    crowd = replace(SHAPES["crowd"], users=arguments.users)
    layouts = {"1 replica on 1 core": (1, 1, 1)}  # replicas, stages and threads
    if arguments.pipeline:
        layouts[f"{count} stages on 1 core each"] = (1, count, 1)
    else:
        layouts |= {f"{count} replicas on 1 core each": (count, 1, 1), f"1 replica on {count} cores": (1, 1, count)}
    async with AsyncExitStack() as stack:  # an idle server uses no CPU, so all can be up and take turns
        runs, memory = [], {}
        for name, (replicas, stages, threads) in layouts.items():
            os.sched_setaffinity(0, allowed[: replicas * stages * threads])  # which the server inherits
            own = [f"--data-parallel-size={replicas}", f"--pipeline-parallel-size={stages}", f"--threads={threads}"]
            server = await stack.enter_async_context(serve(arguments.model, [*flags, *own]))
            await asyncio.gather(*(server.complete(prose.sample(16), 4) for _ in range(2 * replicas)))
            runs.append((name, server, crowd))
            memory[name] = ", ".join(f"{each:.2f}" for each in gigabytes_held(server))
            if replicas > 1:
                runs.append((name, server, replace(crowd, users=crowd.users * replicas)))
        os.sched_setaffinity(0, allowed)
        rates: list[list[float]] = [[] for _ in runs]
        for number in range(arguments.rounds):
            print(f"Round {number + 1} of {arguments.rounds}", file=sys.stderr)
            for (_, server, shape), own_rates in zip(runs, rates, strict=True):
                seconds, _ = await run_round(server, prose, shape, 0.0)
                own_rates.append(shape.users * shape.output_tokens / seconds)
    return [
        {
            "layout": name,
            "users": shape.users,
            "GB in each process": memory[name],
            "output tokens/s": median(own),
            "ratio": median(own) / median(rates[0]),
        }
        for (name, _, shape), own in zip(runs, rates, strict=True)
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--replicas", type=positive, default=2, help="(default: %(default)s)")
    parser.add_argument("--pipeline", action="store_true", help="run that many pipeline stages instead")
    parser.add_argument("--users", type=positive, default=SHAPES["crowd"].users, help="(default: %(default)s)")
    arguments, flags = parser.parse_known_args()
    if not 2 <= arguments.replicas <= len(os.sched_getaffinity(0)):
        parser.error(f"--replicas must be from 2 to the number of cores, which is {len(os.sched_getaffinity(0))}")
    flags = ["--no-speculation", "--device", "cpu", *flags]
    rows = asyncio.run(measure(arguments, flags))
    print(" ".join([arguments.model, *flags]) + f": the median of {arguments.rounds} rounds\n")
    print_table(rows)


if __name__ == "__main__":
    main()
