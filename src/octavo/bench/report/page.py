"""Reads saved results, and fills in the page."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2

from octavo import __version__
from octavo.bench.load.files import SWEEP_FORMAT, read_results
from octavo.bench.load.stages import Sweep
from octavo.bench.report import charts
from octavo.bench.report.runs import Run, run_section
from octavo.bench.report.sweeps import sweep_section
from octavo.core.errors import StartupError

Saved = Run | Sweep
MOST_RESULTS = 8  # more colours could not be told apart


def saved_from(document: dict[str, Any], name: str) -> Saved:
    """One without a label is called `name`."""
    saved = Sweep.from_json(document, name) if document.get("format") == SWEEP_FORMAT else Run.from_json(document, name)
    return replace(saved, label=saved.label or os.path.basename(name).removesuffix(".json"))


def read_saved(paths: Sequence[str], coming: int = 0) -> list[Saved]:
    """`coming` more will join them."""
    saved = [saved_from(document, path) for path in paths for document in read_results(path)]
    if len(saved) + coming > MOST_RESULTS:
        raise StartupError(f"a report compares at most {MOST_RESULTS} results, not {len(saved) + coming}: name fewer")
    return saved


def render(results: Sequence[Saved]) -> str:
    """The first run is the one that the others are compared with."""
    named = list(_numbered(results))
    runs = [each for each in named if isinstance(each, Run)]
    sweeps = [each for each in named if isinstance(each, Sweep)]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = charts.number
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    sections = ([sweep_section(sweeps)] if sweeps else []) + ([run_section(runs)] if runs else [])
    return template.render(sections=sections, frame=charts, version=__version__)


def _numbered(results: Sequence[Saved]) -> Iterator[Saved]:
    """Those that share a label get a number each."""
    uses, seen = Counter(saved.label for saved in results), Counter[str | None]()
    for saved in results:
        seen[saved.label] += 1
        yield replace(saved, label=f"{saved.label} #{seen[saved.label]}") if uses[saved.label] > 1 else saved
