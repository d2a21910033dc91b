"""Recurrences over tokens: state spaces and linear attention."""
