"""SigLIP's vision tower, which takes squares of one size. A family adds the projection to the language model."""

from abc import abstractmethod
from typing import Any

from opwright import Tensor
from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Parameters
from opwright.models.llm.vision.tower import S, Tower

SIGLIP_NAMES = {
    r"^embeddings\.patch_embedding": "v.patch_embd",
    r"^embeddings\.position_embedding": "v.position_embd",
    r"^post_layernorm": "v.post_ln",
    r"^encoder\.layers": "v.blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"layer_norm(\d)": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
}


def siglip_sizes(vision: Fields, width: int, heads: int, patch: int) -> dict[str, Any]:
    """The last three arguments are the family's defaults."""
    return {
        "width": vision.integer("hidden_size", width),
        "ffn": vision.integer("intermediate_size", 3072),
        "layers": vision.integer("num_hidden_layers", 12),
        "heads": vision.integer("num_attention_heads", heads),
        "image_size": vision.integer("image_size", 224),
        "patch": vision.integer("patch_size", patch),
    }


class Siglip(Tower[S]):
    def __init__(self, settings: S, weights: Parameters, fallback: bool) -> None:
        if settings.side % settings.merge:
            raise ModelError(f"{weights.path}: {settings.side} patches a side cannot be merged by {settings.merge}")
        super().__init__(settings, weights, fallback)
        #: The tokens that a square becomes.
        self.tokens = (settings.side // settings.merge) ** 2
        self._places = weights.tensor("v.position_embd.weight", settings.side**2, settings.width)
        #: From levels as [3, image_size, image_size] to [tokens, the language model's width].
        self.embed_square = self.compiled(self._embed_square)

    @abstractmethod
    def project(self, groups: Tensor) -> Tensor:
        """From the hidden states of each token's patches, as [tokens, merge * merge, width]."""

    def _embed_square(self, levels: Tensor) -> Tensor:
        side = self.settings.side
        patch = self.settings.patch
        merge = self.settings.merge
        pixels = self.normalised(levels[:, : side * patch, : side * patch])
        patches = pixels.reshape(3, side, patch, side, patch).transpose(1, 3, 0, 2, 4)
        hidden = self.hidden_state(patches.reshape(-1, 3, patch, patch), self._places)
        groups = hidden.reshape(side // merge, merge, side // merge, merge, -1).transpose(0, 2, 1, 3, 4)
        return self.project(groups.reshape(self.tokens, merge * merge, -1)).astype("float32")
