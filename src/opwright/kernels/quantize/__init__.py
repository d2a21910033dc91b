"""Encoding and repacking of quantised blocks."""
