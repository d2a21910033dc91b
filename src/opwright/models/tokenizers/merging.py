"""The merge loop of BPE, for vocabularies from a GGUF file.

The model in the `tokenizers` library takes up to a second to build, and differs from llama.cpp: it cannot give two
merges one rank, as Llama 2 does for runs of spaces, and it merges across a byte that the vocabulary lacks.
"""

import heapq
from collections.abc import Callable


def merge(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Cut after each character, then remove the cut of lowest rank, leftmost first, until no cut has a rank."""
    end = len(text)
    after = {cut: cut + 1 for cut in range(end)}
    before = {cut + 1: cut for cut in range(end)}
    offers: list[tuple[float, int, int, int]] = []

    def offer(cut: int) -> None:
        if 0 < cut < end:
            start, stop = before[cut], after[cut]
            if (place := rank(text[start:cut], text[cut:stop])) is not None:
                heapq.heappush(offers, (place, start, cut, stop))

    for cut in range(1, end):
        offer(cut)
    while offers:
        _, start, cut, stop = heapq.heappop(offers)
        if after.get(start) == cut and after[cut] == stop:
            del after[cut], before[cut]
            after[start], before[stop] = stop, start
            offer(start)
            offer(stop)
    return [text[start:stop] for start, stop in after.items()]
