"""What an application can ask of a generation: sampling, stop strings, grammars and tools."""
