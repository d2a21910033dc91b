"""Gradients, the loss and the optimisers."""

from collections.abc import Iterator
from math import prod

from opwright.bench.catalogue.describing import Scale, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import case, data


def workloads(s: Scale) -> Iterator[Workload]:
    x = s.rows()
    state = s.rows(state=True)
    size = 4 * prod(s.rows().shape)
    chances = s.rows(within=(0, 2 / x.shape[1]))
    yield from (timed(name, case(x, x)) for name in ("silu_back", "rms_norm_back"))
    yield timed("softmax_back", case(x, chances))
    yield timed("tile_back", case(x, (1, x.shape[1])), split=())
    rows = data(s.tokens, dtype="int32", within=(0, s.tokens))
    yield timed("gather_back", case(x, rows, s.tokens, mode="zero" if s.gpu else "raise"), split=())
    logits = data(s.tokens // 4, s.width(16384))
    labels = data(
        *logits.shape, values=lambda rng, shape: rng.integers(shape[1], size=(shape[0], 1)) == range(shape[1])
    )
    yield timed("cross_entropy_loss", case(logits, labels), split=())
    yield timed("cross_entropy_loss_back", case(1.0, logits, labels), split=())
    yield timed("opt_step_sgd", case(state, x, lr=0.1, weight_decay=0.01), read=3 * size)
    yield timed("opt_step_adamw", case(state, x, state, s.rows(within=(0.1, 1), state=True), 10, lr=0.1), read=7 * size)
    a = data(s.prompt, s.width(1024), dtype=s.product_dtype)
    yield timed("out_prod", case(a, a), split=(), flops=2 * prod(a.shape) * a.shape[1])
