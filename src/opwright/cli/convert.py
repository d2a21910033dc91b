"""Write a language model as a quantised GGUF file, which llama.cpp runs too."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opwright import models
from opwright.cli.display import progress_bar
from opwright.models.llm.recipes import FILE_TYPES
from opwright.models.llm.vision.convert import mmproj_path
from opwright.system.console import HANG_UPS, INTERRUPTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a safetensors folder, a GGUF file or a hub id")
    add("output", help="the GGUF file to write")
    add("--quantize", default="q8_0", metavar="TYPE", help=f"{', '.join(FILE_TYPES)} (default: %(default)s)")
    add("--adapter", help="a LoRA adapter to merge in: PEFT's folder, a GGUF file or a hub id")
    add("--device", help="where the rounding runs (default: the fastest)")


def run(args: argparse.Namespace) -> int:
    with _unwinding(), progress_bar(unit="B", unit_scale=True, delay=1) as show:
        models.convert(args.model, args.output, args.quantize, args.device, adapter=args.adapter, progress=show)
    output = Path(args.output).expanduser()
    print(f"wrote {args.output}: {output.stat().st_size / 1e6:,.1f} MB", file=sys.stderr)
    if (tower := mmproj_path(output)).is_file() and tower.stat().st_mtime >= output.stat().st_mtime:
        print(f"wrote {tower}, the vision tower: {tower.stat().st_size / 1e6:,.1f} MB", file=sys.stderr)
    return 0


@contextmanager
def _unwinding() -> Iterator[None]:
    """Turn fatal signals into `SystemExit`, so that the partial file is removed on the way out."""
    stops = (*INTERRUPTS, *HANG_UPS) if threading.current_thread() is threading.main_thread() else ()
    fatal = [number for number in stops if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
