"""The speedup from speculative decoding on one stream of real chat, where the model stops at EOS.

Every round starts new servers, because drafts also come from earlier outputs, so a repeat would be drafted whole.
"""

import argparse
import asyncio
import sys
from statistics import median
from typing import Any

from benchmarks.harness import Names, Reply, make_parser, positive, print_table, serve

LETTER = """\
Dear neighbours,

The community garden will reopen on Saturday at nine in the morning. Over the winter we repaired the fence, \
replaced the two broken water taps and built six raised beds beside the shed. Please bring your own gloves, since we \
have only a few pairs to lend. Children are welcome, but they must stay away from the compost heap and the tool \
store. On Saturday afternoon there will be tea and cake under the old pear tree, and we will draw lots for the new \
beds. If you cannot come, leave a note in the green box by the gate and we will draw for you.

With best wishes,
The garden committee"""

CODE = '''\
def summarize(orders):
    """Count the orders and add up their prices for each customer."""
    totals = {}
    for order in orders:
        customer = order["customer"]
        if customer not in totals:
            totals[customer] = {"count": 0, "price": 0.0}
        totals[customer]["count"] += 1
        totals[customer]["price"] += order["price"] * order["quantity"]
    for customer, total in sorted(totals.items()):
        print(f"{customer}: {total['count']} orders, {total['price']:.2f} in all")
    return totals'''

SETTINGS = """\
{
  "name": "harbour-watch",
  "listen": {"address": "localhost", "port": 8080, "backlog": 128},
  "storage": {"path": "/var/lib/harbour", "keep_days": 30, "compress": true},
  "sensors": [
    {"id": "north-pier", "kind": "tide", "every_seconds": 60},
    {"id": "lighthouse", "kind": "wind", "every_seconds": 15}
  ],
  "alerts": {"wind_above_knots": 40, "tide_above_metres": 5.5}
}"""

TASKS = {
    "edit": {
        "quote a letter": f"Repeat the following letter word for word.\n\n{LETTER}",
        "change a day": f"Write out this letter again in full, with Saturday changed to Sunday.\n\n{LETTER}",
        "rename in code": f"Rename the function to `report`, and give me the whole function.\n\n```python\n{CODE}\n```",
        "edit JSON": f"Change the port to 9090, and give me the whole file.\n\n```json\n{SETTINGS}\n```",
    },
    "free": {
        "explain": "Why does the sea have tides? Explain it to a curious child.",
        "story": "Tell me a short story about a baker who is afraid of the dark.",
        "advise": "I have a job interview next week and I am nervous. What should I do to prepare?",
        "compare": "What are the main differences between living in a village and living in a city?",
    },
}

Round = dict[str, Reply]


async def run_round(arguments: argparse.Namespace, flags: list[str], prompts: dict[str, str]) -> tuple[Round, Round]:
    """With and without drafts. The servers take turns at each prompt, so that machine noise affects both equally."""
    drafter = ["--speculative-config.model", arguments.draft_model] if arguments.draft_model else []
    options = {"temperature": arguments.temperature, "seed": 0}
    on: Round = {}
    off: Round = {}
    async with (
        serve(arguments.model, [*flags, *drafter]) as drafting,
        serve(arguments.model, [*flags, "--no-speculation"]) as plain,
    ):
        for server in (drafting, plain):
            await server.chat("Hello!", 8)
        for name, prompt in prompts.items():
            on[name] = await drafting.chat(prompt, arguments.max_tokens, **options)
            off[name] = await plain.chat(prompt, arguments.max_tokens, **options)
    return on, off


def compare(label: str, names: list[str], on: list[Round], off: list[Round]) -> dict[str, Any]:
    """Speeds are of whole requests, so they include the prefill."""

    def speed(rounds: list[Round]) -> float:
        return median(
            sum(replies[name].tokens for name in names)
            / sum(replies[name].arrivals[-1] - replies[name].sent for name in names)
            for replies in rounds
        )

    same = all(replies[name].text == off[0][name].text for replies in on + off for name in names)
    return {
        "task": label,
        "tokens": sum(off[0][name].tokens for name in names),
        "tokens/s without": speed(off),
        "tokens/s with": speed(on),
        "gain": speed(on) / speed(off),
        "same text": "yes" if same else "NO",
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--max-tokens", type=positive, default=256, help="of an answer (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="(default: %(default)s)")
    parser.add_argument("--draft-model", help="a smaller model with the same tokenizer")
    parser.add_argument("--tasks", action=Names, known=TASKS, default=list(TASKS))
    arguments, flags = parser.parse_known_args()
    kinds = {kind: TASKS[kind] for kind in arguments.tasks}
    prompts = {name: prompt for tasks in kinds.values() for name, prompt in tasks.items()}
    rounds = [asyncio.run(run_round(arguments, flags, prompts)) for _ in range(arguments.rounds)]
    on, off = map(list, zip(*rounds, strict=True))
    rows = [compare(f"{kind}: {name}", [name], on, off) for kind, tasks in kinds.items() for name in tasks]
    rows += [compare(f"{kind}: all", list(tasks), on, off) for kind, tasks in kinds.items()]
    print(" ".join([arguments.model, *flags]) + f": the median of {arguments.rounds} rounds\n")
    print_table(rows)
    if any(row["same text"] != "yes" for row in rows):
        sys.exit("speculation changed an output")


if __name__ == "__main__":
    main()
