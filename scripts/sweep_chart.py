"""Prints the chart of a sweep for docs/performance.md: opwright bench --sweep --json | python scripts/sweep_chart.py"""

import json
import sys

from opwright.bench.sweep import chart

print(chart(json.load(sys.stdin)))
