"""The merge loop of BPE, for vocabularies from a GGUF file.

The model in the `tokenizers` library takes up to a second to build, and differs from llama.cpp: it cannot give two
merges one rank, as Llama 2 does for runs of spaces, and it merges across a byte that the vocabulary lacks.
"""

import heapq
from collections.abc import Callable


def merge(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Start from single characters, and join the adjacent pair of lowest rank, leftmost first, while any has a rank."""
    # The symbols are a linked list of their boundaries. A queued pair is stale once a boundary of it has gone.
    end = len(text)
    after = {cut: cut + 1 for cut in range(end)}
    before = {cut + 1: cut for cut in range(end)}
    queue: list[tuple[float, int, int, int]] = []

    def enqueue(cut: int) -> None:
        if 0 < cut < end:
            start, stop = before[cut], after[cut]
            if (place := rank(text[start:cut], text[cut:stop])) is not None:
                heapq.heappush(queue, (place, start, cut, stop))

    for cut in range(1, end):
        enqueue(cut)
    while queue:
        _, start, cut, stop = heapq.heappop(queue)
        if after.get(start) == cut and after[cut] == stop:
            del after[cut], before[cut]
            after[start], before[stop] = stop, start
            enqueue(start)
            enqueue(stop)
    return [text[start:stop] for start, stop in after.items()]
