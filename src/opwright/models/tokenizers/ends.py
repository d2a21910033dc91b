"""The tokens that end a generation by their name. A file declares one or two, but chat models stop on several."""

from collections.abc import Container, Mapping

#: Those of llama.cpp. The last two lines have the padding and file separators of fill-in-the-middle models.
END_NAMES = frozenset(
    {"</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
    | {"<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]"}
    | {"<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["}
    | {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"}
    | {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>"}
    | {"<REPO>", "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>"}
)


def named_ends(added: Mapping[str, int], control_ids: Container[int], template: str) -> set[int]:
    """An end's name is not enough: Qwen's "</s>" is ordinary text. It must be a control token, or in the template."""
    names = {name for name in END_NAMES & added.keys() if added[name] in control_ids or name in template}
    if names & {"<|call|>", "<|calls|>"} and names & {"<|return|>", "<|flush|>"}:
        names.discard("<|end|>")  # in the Harmony format it ends the reasoning, and the answer follows
    if "<|tool_response>" in added:  # Gemma 4 waits there for a tool, though in GGUF it is no control token
        names.add("<|tool_response>")
        names.discard("</s>")  # an HTML tag in Gemma's vocabulary
    return {added[name] for name in names}
