import json

import pytest

from opwright.models.llm.checkpoint import open_checkpoint


@pytest.fixture(scope="session")
def smol():
    return open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smol_vocabulary(smol):
    """SmolLM2's vocabulary as GGUF metadata."""
    source = json.loads((smol.path / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    control = {token["id"] for token in source["added_tokens"]}
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if number in control else 1 for number in range(len(tokens))],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in source["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": smol.tokenizer.chat_template,
    }
