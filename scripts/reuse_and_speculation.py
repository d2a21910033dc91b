"""Time what the prefix cache and speculation save, with a real model."""

import argparse
import inspect
import textwrap
from statistics import median
from time import perf_counter

import opwright as ow

CODE = inspect.getsource(textwrap.dedent)
PROSE = " ".join(inspect.getdoc(argparse).split()[:130])
#: The first two copy from their prompts, and the others do not.
TASKS = {
    "copy prose": (f"{PROSE}\n\nHere is the same text again:\n\n{PROSE[:60]}", {"chat": False}),
    "copy code": (f"{CODE}\n\n# The same function again\n{CODE[:80]}", {"chat": False}),
    "write, greedy": ("Explain how a rainbow forms.", {}),
    "write, sampled": ("Write a story about a lighthouse.", {"temperature": 0.9, "seed": 1}),
}


def prefix_seconds(model: ow.models.LanguageModel, number: int) -> list[float]:
    """To the first token of two questions after the same 800 tokens, which no earlier call has used."""
    prefix = model.tokenize(f"Document {number}. {inspect.getsource(textwrap)}")[:800]
    seconds = []
    for question in ("\nWhat does this module do?", "\nWhich class is the main one here?"):
        start = perf_counter()
        model.generate_many([prefix + model.tokenize(question)], 1)
        seconds.append(perf_counter() - start)
    return seconds


def rate(model: ow.models.LanguageModel, prompt: str, controls: dict) -> float:
    """After the first token."""
    (generation,) = model.generate_many([prompt], 150, ignore_eos=True, **controls)
    return generation.decoded_tokens / generation.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    plain = ow.models.load(args.model, args.device, "auto")
    guessing = ow.models.load(args.model, args.device, "auto", speculate=True, draft=args.draft)
    new, repeated = map(median, zip(*[prefix_seconds(plain, number) for number in range(args.rounds + 1)][1:]))
    print(f"first token: {1e3 * new:.0f} ms, and {1e3 * repeated:.1f} with the prefix cached: {new / repeated:.1f} x")
    for name, task in TASKS.items():
        pairs = [(rate(plain, *task), rate(guessing, *task)) for _ in range(args.rounds + 1)][1:]
        without, with_guesses = map(median, zip(*pairs))
        ratio = median(b / a for a, b in pairs)
        print(f"{name}: {without:.0f} tokens/s, and {with_guesses:.0f} with speculation: {ratio:.2f} x")


if __name__ == "__main__":
    main()
