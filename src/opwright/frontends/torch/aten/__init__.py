"""Translations of ATen's operators, by family. Importing this fills the table."""

from opwright.frontends.torch.aten import (  # noqa: F401
    counting,
    creation,
    elementwise,
    embeddings,
    encoders,
    images,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    spectral,
    vision,
)
