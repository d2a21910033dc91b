"""The parts that architectures are built from. Each is a frozen dataclass of settings, which holds no weights."""
