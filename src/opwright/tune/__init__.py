"""Measures a device: its fast paths on first use (`calibrate`), and its best tilings on request (`search`)."""
