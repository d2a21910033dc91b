"""Runs llama.cpp's converter on each folder that a line of its input names. Importing it takes seconds."""

import runpy
import sys
from pathlib import Path

source = Path(sys.argv[1])
sys.path[:0] = [str(source), str(source / "gguf-py")]


def convert(folder):
    if (folder / "adapter_config.json").exists():
        sys.argv = ["convert", str(folder), "--outtype", "f32", "--outfile", str(folder.with_name("adapter.gguf"))]
        sys.argv += ["--base", str(folder.with_name("base"))]
        runpy.run_module("convert_lora_to_gguf", run_name="__main__")
        return
    import convert_hf_to_gguf
    from conversion import base

    # It knows vocabularies by their hashes, so the test adds the random model's own afterwards.
    base.TextModel.prepare_metadata = lambda self, vocab_only: base.ModelBase.prepare_metadata(self, vocab_only)
    sys.argv = ["convert", str(folder), "--outtype", "f32", "--outfile", str(folder.with_name("theirs.gguf"))]
    convert_hf_to_gguf.main()


for line in sys.stdin:
    try:
        convert(Path(line.strip()))
        print("done", flush=True)
    except Exception as error:
        print(repr(error), flush=True)
