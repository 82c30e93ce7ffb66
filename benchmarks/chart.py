"""Draws docs/speed.svg from the first table of docs/performance.md."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {
    "octavo": "#1a6fd4",
    "ik_llama.cpp Q8_0": "#4a5563",
    "llama.cpp Q8_0": "#8c96a3",
    "OpenVINO int8": "#c9ced6",
    "vLLM bfloat16": "#d9b26f",
}


def read_table() -> list[dict[str, str]]:
    lines = dropwhile(lambda line: not line.startswith("|"), (DOCS / "performance.md").read_text().splitlines())
    head, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in takewhile(bool, lines))
    return [dict(zip(head, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_table()
    models = list(dict.fromkeys(row["Model"] for row in rows))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "octavo", "font.size": 9}
    figure, panels = plt.subplots(1, len(models), figsize=(9, 4.4), layout="constrained", squeeze=False)
    for model, panel in zip(models, panels[0], strict=True):
        own = [row for row in rows if row["Model"] == model]
        for place, (engine, colour) in enumerate(COLOURS.items()):
            speeds = [float(row[engine] or 0) for row in own]
            bars = panel.barh(np.arange(len(own)) + 0.17 * (place - 2), speeds, 0.17, color=colour, label=engine)
            panel.bar_label(bars, [row[engine] for row in own], padding=2, fontsize=7)
        panel.set_yticks(range(len(own)), [row["Workload"] for row in own])
        panel.set(title=f"SmolLM2-{model}, tokens/s on two Zen 5 cores", xticks=[], ylim=(len(own) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.margins(x=0.08)
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS), frameon=False
    )
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
