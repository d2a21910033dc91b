"""PagedAttention: K and V lie in pages of one pool, and a block table lists the pages of each sequence.

The operator calls a page a block. Here a block is what a kernel takes in one iteration, which may span several pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import At, Quantized, Source, Stored

#: Entries of a block table in a GPU's cache line.
_LINE_ENTRIES = 32


def paged(pool: Source, table: Source, page_keys: int) -> "Paged":
    """A pool of [KV heads, slots, dim] and a table of [batch..., pages], seen as [batch..., KV heads, keys, dim]."""
    shape = (*table.shape[:-1], pool.shape[0], table.shape[-1] * page_keys, pool.shape[-1])
    if isinstance(pool, Quantized):
        return _PagedQuantized(
            pool.dtype, shape, pool.buffer, pool.packing, pool=pool, table=table, page_keys=page_keys
        )
    return Paged(pool.dtype, shape, pool=pool, table=table, page_keys=page_keys)


def located(source: Source, row: At) -> tuple[Source, At]:
    """Where the row at [batch..., KV head, key] lies. The rest of its page follows it, with no further look-up."""
    return (source.pool, source.in_pool(row)) if isinstance(source, Paged) else (source, row)


def for_hints(source: Source) -> Source:
    """The same keys, for prefetches. Its look-ups never merge with the real ones, so a GPU may run them early."""
    if not (isinstance(source, Paged) and isinstance(table := source.table, Stored)):
        return source
    return replace(source, table=replace(table, buffer=table.buffer.view(table.buffer.dtype)))


def prefetch_table(source: Source, batch: Sequence[Int]) -> None:
    """A GPU's workgroup hints at its sequence's table, which it can look into only once it has read the length."""
    if isinstance(source, Paged):
        entry = ir.thread_id() * _LINE_ENTRIES
        with ir.when(entry < source.table.shape[-1]):
            source.table.prefetch((*batch, entry))


@dataclass(eq=False)
class Paged(Source):
    pool: Source = field(kw_only=True)
    table: Source = field(kw_only=True)
    page_keys: int = field(kw_only=True)

    def page(self, batch: Sequence[Int], key: Int) -> Value:
        """The page that holds a key. Whatever the key and the table are, it lies inside the pool."""
        number = ir.minimum(ir.assume(ir.value_of(key), 0) // self.page_keys, self.table.shape[-1] - 1)
        entry = ir.cast(ir.clamp(self.table[(*batch, ir.assume(number, 0))], 0, 1 << 30), ir.i32)
        return ir.assume(ir.minimum(entry, self.pool.shape[1] // self.page_keys - 1), 0)

    def slot(self, page: Value, key: Int) -> Value:
        return page * self.page_keys + ir.assume(ir.value_of(key), 0) % self.page_keys

    def in_pool(self, at: Sequence[Int]) -> At:
        """The KV head and the slot of [batch..., KV head, key]."""
        *batch, head, key = at
        return ir.value_of(head), self.slot(self.page(batch, key), key)

    def prefetch(self, at: Sequence[Int]) -> None:
        self.pool.prefetch((*self.in_pool(at[:-1]), at[-1]))

    def _element(self, at: At) -> Value:
        return self.pool[(*self.in_pool(at[:-1]), at[-1])]

    def _children(self) -> Sequence[Source]:
        return self.pool, self.table

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"pool": bind(self.pool, arguments), "table": bind(self.table, arguments)}


@dataclass(eq=False)
class _PagedQuantized(Paged, Quantized):
    def number(self, at: Sequence[Int]) -> Value:
        assert isinstance(self.pool, Quantized)
        return self.pool.number(self.in_pool(at))

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        fields = super()._bound_fields(arguments)
        return fields | {"buffer": fields["pool"].buffer, "index": arguments.index}
