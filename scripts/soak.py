"""Send `opwright serve` many mixed requests on loopback, hang up on a fifth, and watch its memory and its cache.

The model is the tests' tiny one, with a small cache so that streams are preempted. Memory is the resident size that
/metrics reports on Linux. The exit status is 1 if a request gets the wrong status, anything is still held at the end,
or memory grows by over 2% in the second half.
"""

import argparse
import http.client
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from models.tiny import write_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CONTROLS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9, "presence_penalty": 0.5},
    {"stop": ["e", "ab"]},
    {"n": 3},
    {"regex": "[a-z]{5,20}"},
    {"json_schema": CITY},
    {"tools": [{"type": "function", "name": "weather", "parameters": CITY}], "tool_choice": "required"},
    {"logprobs": True, "top_logprobs": 2},
]
#: The tokenizer caches about 3 MB of words for each thread. Ever new words would look like a leak until that is full.
WORDS = [f" {first}{vowel}{last}" for first in "bdfgkmprst" for vowel in "aeiou" for last in ("n", "ck", "lly")]
#: Each must be zero at the end.
HELD = ("admitted", "streams_running", "streams_waiting", "cache_held_blocks")
MEMORY = "process_resident_memory_bytes"
STAGES = 10


@contextmanager
def server(folder: Path, device: str) -> Iterator[str]:
    """Gives the host and the port. Of the server's log, only what is no request's line is shown."""
    flags = ["--model", str(write_model(folder)), "--device", device, "--port", "0", "--cache-tokens", "2048"]
    command = [sys.executable, "-m", "opwright", "serve", *flags]
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True) as process:
        try:
            yield urlsplit(next(process.stdout).split()[-1]).netloc
        finally:
            process.terminate()
            print(*(line for line in log.read_text().splitlines() if " total=" not in line), sep="\n", file=sys.stderr)


def request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """A route and a body. The prompt starts with one of a few shared prefixes."""
    prompt = rng.choice("abcd") * rng.choice([0, 100, 300]) + "".join(rng.choices(WORDS, k=rng.randint(1, 20)))
    route, body = rng.choice(
        [
            ("chat/completions", {"messages": [{"role": "user", "content": prompt}]}),
            ("completions", {"prompt": prompt}),
            ("completions", {"prompt": list(prompt.encode())}),
            ("responses", {"input": prompt}),
        ]
    )
    return route, body | {"stream": rng.random() < 0.6}


def send(host: str, number: int) -> str:
    """Says how the request ended. A tenth of those that are not hung up on are bad."""
    rng = random.Random(number)
    route, body = request(rng)
    length = "max_output_tokens" if route == "responses" else "max_tokens"
    with closing(http.client.HTTPConnection(host, timeout=300)) as connection:
        post = partial(connection.request, "POST", f"/v1/{route}")
        if number % 5 == 0:
            post(json.dumps(body | {length: -1, "ignore_eos": True}))
            return hang_up(connection, body["stream"], rng)
        controls = rng.choice(CONTROLS)
        if route == "completions" and "logprobs" in controls:
            controls = {"logprobs": 2, "echo": True}
        is_bad = rng.random() < 0.1
        post(json.dumps(body | controls | {length: rng.randint(1, 60)} | ({"top_p": 2} if is_bad else {})))
        response = connection.getresponse()
        text = response.read()
    if is_bad:
        return "refused" if response.status == 400 else "wrong"
    return "answered" if response.status == 200 and b'"error":{' not in text else "wrong"


def hang_up(connection: http.client.HTTPConnection, streams: bool, rng: random.Random) -> str:
    """After some of a stream's lines, or at some moment of the wait for a whole answer."""
    if streams:
        with connection.getresponse() as response:
            for _ in range(rng.randint(0, 60)):
                response.readline()
    else:
        time.sleep(rng.uniform(0, 0.3))
    return "hung up"


def metrics(host: str) -> Counter[str]:
    """Summed over their labels, but for the status of requests."""
    with closing(http.client.HTTPConnection(host)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    found = Counter[str]()
    for sample in (sample for family in families for sample in family.samples):
        name = sample.name.removeprefix("opwright_")
        found[f"status {sample.labels['status']}" if name == "requests_total" else name] += round(sample.value)
    return found


def soak(host: str, requests: int, clients: int) -> bool:
    endings = Counter[str]()
    memory = []
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        for done, ending in enumerate(threads.map(partial(send, host), range(requests)), 1):
            endings[ending] += 1
            if done % max(requests // STAGES, 1) == 0:
                memory.append(metrics(host)[MEMORY])
                print(f"{done:6} requests {time.perf_counter() - start:5.0f} s {memory[-1] / 1e6:7.1f} MB", flush=True)
    time.sleep(1)  # for the last hang-ups to arrive
    last = metrics(host)
    print(dict(endings))
    for name in (*HELD, "cache_blocks", *sorted(name for name in last if name.startswith("status "))):
        print(f"{name}: {last[name]}")
    for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"):
        print(f"{name}: {last[f'{name}_total']}")
    is_flat = memory[-1] <= 1.02 * memory[(len(memory) - 1) // 2]
    return is_flat and not (endings["wrong"] or last["status 500"] or any(last[name] for name in HELD))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, server(Path(folder), args.device) as host:
        return 0 if soak(host, args.requests, args.clients) else 1


if __name__ == "__main__":
    sys.exit(main())
