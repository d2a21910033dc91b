"""Reductions and scans along rows."""
