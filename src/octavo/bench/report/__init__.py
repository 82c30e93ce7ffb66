"""Saved runs and sweeps as one HTML file, which needs no script and no network."""

from octavo.bench.report.page import Saved, read_saved, render, saved_from

__all__ = ["Saved", "read_saved", "render", "saved_from"]
