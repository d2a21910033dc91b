"""Whisper, from a recording to its text."""
