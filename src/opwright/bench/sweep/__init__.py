"""Finds cliffs: times workloads that are drawn at random, each beside the fastest peer."""

from opwright.bench.sweep.families import FAMILIES, Sweep
from opwright.bench.sweep.report import Standing, chart, standing
from opwright.bench.sweep.running import run

__all__ = ["FAMILIES", "Standing", "Sweep", "chart", "run", "standing"]
