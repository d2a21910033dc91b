"""Rotary position embeddings, and their settings in both formats."""

from dataclasses import dataclass
from typing import Literal

import opwright as ow
from opwright import Tensor
from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.llm.keys import ROPE_KEYS
from opwright.models.llm.rope_scaling import Reads, Scaling, scaling_from_gguf, scaling_from_json, store_scaling
from opwright.models.llm.settings import Settings
from opwright.models.llm.step import Step

Style = Literal["pairs", "halves"]


@dataclass(frozen=True)
class Rope:
    """At position p, pair i of a head is turned by p * base ** (-2 * i / dims) / scaling.factors[i]."""

    dims: int
    base: float
    style: Style
    scaling: Scaling = Scaling()  # noqa: RUF009 (it is a tuple)
    #: Where in a head the turned dimensions start.
    offset: int = 0
    #: For M-RoPE, the pairs of time, height and width, which take turns.
    sections: tuple[int, ...] | None = None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        turned = self._turned(x, step, self.scaling.factors)
        if not self.scaling.long_from:
            return turned
        return ow.where(step.is_long[:, None, None], self._turned(x, step, self.scaling.long_factors), turned)

    def _turned(self, x: Tensor, step: Step, factors: tuple[float, ...] | None) -> Tensor:
        return ow.rope(
            x,
            step.section_positions if self.sections else step.positions,
            dims=self.dims,
            base=self.base,
            style=self.style,
            factors=factors,
            offset=self.offset,
            magnitude=self.scaling.gain,
            sections=self.sections,
            sectioning="interleaved" if self.sections else "blocks",
        )


def read_rope(
    settings: Settings,
    head_dim: int,
    style: Style,
    reads: Reads = Reads.NOTHING,
    *,
    partial: bool = False,
    section: Fields | None = None,
) -> Rope:
    """With `partial`, config.json may limit it to a part of each head. `section` stands in for `rope_section`."""
    fields = settings.fields
    context = settings.integer("max_position_embeddings", "context_length")
    if settings.is_gguf:
        dims = _checked(fields.integer("rope.dimension_count", head_dim), head_dim, settings)
        base = fields.positive("rope.freq_base", 10000.0)
        return Rope(dims, base, style, scaling_from_gguf(settings, base, dims, reads))
    section = section or rope_section(fields)
    share = section.positive("partial_rotary_factor", 1.0)
    dims = settings.store(
        "rope.dimension_count", _checked(int(head_dim * (share if partial else 1)), head_dim, settings)
    )
    base = settings.store("rope.freq_base", section.positive("rope_theta", 10000.0))
    scaling = scaling_from_json(section, base, dims, context, reads)
    # In transformers the others turn whole heads. Plain RoPE ignores this key there, and scaled RoPE fails with it.
    if share != 1 and not partial and scaling != Scaling():
        section.refuse("partial_rotary_factor", "1 with RoPE scaling")
    store_scaling(settings, scaling, reads)
    return Rope(dims, base, style, scaling)


def rope_section(fields: Fields) -> Fields:
    """config.json's section, merged with the keys that older files keep outside it, in transformers' precedence."""
    old, new = fields.section("rope_scaling"), fields.section("rope_parameters")
    section = old if old.values else new
    values = dict(section.values)
    for key in ("rope_theta", "partial_rotary_factor"):
        values[key] = section.get(key, fields.get(key))
    key = "original_max_position_embeddings"
    values[key] = fields.get(key, section.get(key))
    return ROPE_KEYS.screen(Fields(values, fields.path))


def _checked(dims: int, head_dim: int, settings: Settings) -> int:
    if dims % 2 or not 0 < dims <= head_dim:
        raise ModelError(
            f"{settings.path}: RoPE covers {dims} dimensions, which must be even and within a head's {head_dim}"
        )
    return dims
