"""The fused operator that `nn.TransformerEncoderLayer` calls in inference."""

from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.table import translates

#: The `mask_type` of a mask over [batch, keys]. The others broadcast as they are.
_PADDING = 1


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    qkv, projection = args[0:2], args[2:4]
    use_gelu, norm_first, eps = args[4:7]
    first_norm, second_norm, up, down = (args[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*args[15:], None, None)[:2]
    batch, length, _ = x.shape
    if mask is not None:  # anything but zero hides a key
        mask = (mask[:, None, None] if mask_type == _PADDING else mask) == 0

    def attend(x: Tensor) -> Tensor:
        parts = ow.linear(x, *qkv).reshape(batch, length, 3, heads, width // heads).transpose(2, 0, 3, 1, 4)
        mixed = ow.attention(parts[0], parts[1], parts[2], mask=mask)
        return ow.linear(mixed.transpose(0, 2, 1, 3).reshape(batch, length, width), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = ow.linear(x, *up)
        return ow.linear(ow.gelu(hidden) if use_gelu else ow.relu(hidden), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(ow.layer_norm(x, weight, bias, eps))
        else:
            x = ow.layer_norm(x + block(x), weight, bias, eps)
    return x
