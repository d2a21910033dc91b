"""Measure a server under many streams: its rate beside the engine's own, and how long its clients wait for tokens.

Each client sends its next request when the last has ended. Prompts are random tokens, so none shares a prefix.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter
from urllib.parse import urlsplit

import numpy as np

import opwright as ow

RNG = np.random.default_rng()


@dataclass
class Exchange:
    sent: float
    #: When each delivery of tokens came. One may hold several.
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0


def prompt(length: int) -> list[int]:
    return RNG.integers(300, 20000, length).tolist()


async def exchange(url: str, length: int, most: int) -> Exchange:
    """It speaks HTTP itself, since a client library would be slower than the server."""
    fields = {"prompt": prompt(length), "max_tokens": most, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps(fields | {"stream_options": {"include_usage": True}})
    address = urlsplit(url)
    found = Exchange(perf_counter())
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    received = b""
    while data := await reader.read(1 << 16):
        received += data
        if b'"text"' in data:
            found.arrivals.append(perf_counter())
    writer.close()
    counts = re.findall(rb'"completion_tokens": ?(\d+)', received)
    if not counts or int(counts[-1]) != most:
        sys.exit(f"an answer is not of {most} tokens: {received[-400:]!r}")
    found.tokens = most
    return found


async def load(url: str, length: int, answers: np.ndarray) -> list[Exchange]:
    """`answers` has each client's lengths of answers."""

    async def client(lengths: list[int]) -> list[Exchange]:
        return [await exchange(url, length, most) for most in lengths]

    return [each for some in await asyncio.gather(*map(client, answers.tolist())) for each in some]


def waits(exchanges: list[Exchange], start: float, stop: float) -> str:
    """Of those that overlap a span of time."""
    firsts = [(each.sent, each.arrivals[0]) for each in exchanges]
    gaps = [pair for each in exchanges for pair in pairwise(each.arrivals)]
    parts = []
    for name, spans in (("first token", firsts), ("between deliveries", gaps)):
        times = [1e3 * (b - a) for a, b in spans if b > start and a < stop] or [np.nan]
        parts.append(f"{name} {np.median(times):.1f} ms, 99% {np.percentile(times, 99):.1f}")
    each = sum(each.tokens for each in exchanges) / sum(len(each.arrivals) for each in exchanges)
    return f"{'; '.join(parts)}; {each:.1f} tokens a delivery"


def rate(exchanges: list[Exchange]) -> float:
    seconds = max(each.arrivals[-1] for each in exchanges) - min(each.sent for each in exchanges)
    return sum(each.tokens for each in exchanges) / seconds


async def measure(url: str, args: argparse.Namespace) -> None:
    even = np.full((args.streams, args.requests), args.tokens)
    await load(url, args.tokens, even[:, :1])
    found = await load(url, args.tokens, even)
    print(f"HTTP, equal answers: {rate(found):,.0f} tokens/s; {waits(found, 0, np.inf)}")
    uneven = RNG.integers(args.tokens // 2, args.tokens * 3 // 2, even.shape)
    found = await load(url, args.tokens, uneven)
    steady = max(each.arrivals[0] for each in found[:: args.requests])
    print(f"HTTP, unequal answers: {rate(found):,.0f} tokens/s; after the start: {waits(found, steady, np.inf)}")
    if args.long:
        others = asyncio.create_task(load(url, args.tokens, uneven[1:]))
        await asyncio.sleep(2 * (steady - found[0].sent))
        long = await exchange(url, args.long, 1)
        report = waits(await others, long.sent, long.arrivals[0])
        print(f"A prompt of {args.long:,} tokens takes {long.arrivals[0] - long.sent:.2f} s. Meanwhile: {report}")


def engine_rate(args: argparse.Namespace) -> float:
    """Of the same requests, as one call."""
    model = ow.models.load(args.model, args.device, "auto", max_streams=args.streams)
    best = 0.0
    for _ in range(3):
        prompts = [prompt(args.tokens) for _ in range(args.streams * args.requests)]
        start = perf_counter()
        model.generate_many(prompts, args.tokens, ignore_eos=True)
        best = max(best, len(prompts) * args.tokens / (perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--model", help="serve this, and time the engine alone too")
    target.add_argument("--url", help="a server that is running, such as llama-server")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--requests", type=int, default=4, help="of each client")
    parser.add_argument("--tokens", type=int, default=128, help="in a prompt, and in an answer")
    parser.add_argument("--long", type=int, metavar="TOKENS", help="also send one prompt of this length")
    args = parser.parse_args()
    if args.url:
        asyncio.run(measure(args.url, args))
        return
    flags = ["--model", args.model, "--device", args.device, "--port", "0", "--max-streams", str(args.streams)]
    command = [sys.executable, "-m", "opwright", "serve", *flags]
    start = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            greeting = server.stdout.readline() or sys.exit(f"this did not start: {' '.join(command)}")
            print(f"Ready after {perf_counter() - start:.1f} s")
            asyncio.run(measure(greeting.split()[-1], args))
        finally:
            server.terminate()
    print(f"The engine alone, equal answers: {engine_rate(args):,.0f} tokens/s")


if __name__ == "__main__":
    main()
