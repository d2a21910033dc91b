"""Translations of other libraries' models to public operators."""
