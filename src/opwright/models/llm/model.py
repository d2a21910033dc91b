"""A language model, from text to text."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import Device
from opwright.errors import ArgumentTypeError, OutOfRangeError, require
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.chat import Chat
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.generation import Generation, Request, whole
from opwright.models.llm.runner import Context
from opwright.models.pool import Loan, Pool
from opwright.models.tokenizers.chat import encode_chat
from opwright.models.tokenizers.messages import Messages


class LanguageModel:
    """Get one from `ow.models.load`. Several generations may be under way at once; each has its own cache."""

    def __init__(self, checkpoint: Checkpoint, network: Llama, device: Device, cache_dtype: str) -> None:
        self.device = device
        #: The most tokens that a prompt and its answer can have together.
        self.context_length = network.config.context
        untouched = set() if network.config.tied_embeddings else {"embedding"}
        #: The bytes of weights that each generated token reads.
        self.bytes_per_token = sum(weight.nbytes for name, weight in network.weights.items() if name not in untouched)
        self._checkpoint = checkpoint
        self._network = network
        self._cache_dtype = cache_dtype
        self._new_context = partial(Context, network, device, cache_dtype)
        self._contexts = Pool(self._new_context)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, with the start token if the model uses one."""
        return self._checkpoint.tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int], special: bool = False) -> str:
        """The text of the ids. Control tokens are left out, unless `special` asks for their text too."""
        return self._checkpoint.tokenizer.decode(self._checked(token_ids), show_special=special)

    def logits(self, token_ids: Sequence[int]) -> NDArray[Any]:
        """The float32 logits after each token, as [tokens, vocabulary], from an empty context."""
        tokens = self._fitting(token_ids, self.context_length)
        loan = self._borrow()
        return loan.item.logits(tokens)

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int = 128,
        temperature: float = 0.0,
        chat: bool = True,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> Generation:
        """Yield the answer as it comes, until the model ends it, `max_tokens` are out or the context is full.

        With `chat` the prompt goes through the model's chat template, and may be a list of messages with a "role"
        and a "content". `template_args` are more variables for the template, such as `enable_thinking`. Text that
        spells a control token stays text there, unless `parse_special` is on. Without `chat` it is always parsed.

        A temperature of 0 takes the likeliest token. `top_k=0` and `top_p=1` keep every token.
        """
        request = Request.checked(max_tokens, temperature, top_k, top_p, seed, ignore_eos)
        require(
            chat or not template_args, f"template_args {template_args!r:.80} need chat=True, which uses the template"
        )
        tokens = self._prompt_tokens(prompt, chat, template_args, parse_special)
        return self._start(tokens, request, self._borrow, continues=not chat)

    def chat(self, system: str | None = None) -> Chat:
        """Begin a conversation, which has a cache of its own."""
        return Chat(self, self._new_context(), system)

    def _start(
        self, tokens: list[int], request: Request, borrow: Callable[[], Loan[Context]], continues: bool
    ) -> Generation:
        result = Generation(len(tokens), [])
        # With no cycle, a generation that is dropped lets go of its cache at once.
        result._pieces = self._text(self._choose(weakref.proxy(result), tokens, request, borrow), continues)
        return result

    def _prompt_tokens(
        self, prompt: str | Messages, chat: bool, template_args: Mapping[str, Any] | None, parse_special: bool
    ) -> list[int]:
        if isinstance(prompt, str) and not chat:
            tokens = self.tokenize(prompt)
        else:
            tokens = encode_chat(self._checkpoint.tokenizer, _messages(prompt, chat), template_args, parse_special)
        tokens = self._fitting(tokens, self.context_length - 1)
        require(tokens, "the prompt is empty")
        self._checkpoint.check_generation(len(tokens))
        return tokens

    def _choose(
        self, result: Generation, tokens: list[int], request: Request, borrow: Callable[[], Loan[Context]]
    ) -> Iterator[int]:
        """Yield the answer's tokens. A chat's cache may hold the start of the prompt already, which is then skipped."""
        ends = () if request.ignore_eos else self._checkpoint.tokenizer.end_ids
        sampling = request.sampling
        rng = np.random.default_rng(request.seed)
        count = min(request.max_tokens, self.context_length - len(tokens))
        randoms = iter(lambda: int(rng.integers(1 << 32)) if sampling.temperature else 0, None)
        loan = borrow()
        context = loan.item
        start = perf_counter()
        for number, token in enumerate(context.continuation(tokens[context.length :], sampling, randoms, count)):
            if number == 0:
                result.prompt_seconds = perf_counter() - start
            elif number > 1:
                result.decode_seconds += perf_counter() - start
                result.decoded_tokens += 1
            if token in ends:
                result.finish_reason = "stop"
                break
            result.tokens.append(token)
            yield token
            start = perf_counter()
        else:
            result.finish_reason = "length"
        self._contexts.take_idle()  # one spare cache is enough, and this one will be it

    def _text(self, tokens: Iterator[int], continues: bool) -> Iterator[str]:
        stream = self._checkpoint.tokenizer.stream(continues=continues)
        yield from filter(None, map(stream.push, tokens))
        yield from filter(None, [stream.finish()])

    def _borrow(self) -> Loan[Context]:
        loan = self._contexts.lend()
        loan.item.length = 0
        return loan

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        listed = token_ids.ndim > 0 if isinstance(token_ids, np.ndarray) else isinstance(token_ids, Sequence)
        if not listed or isinstance(token_ids, str):
            raise ArgumentTypeError(f"token_ids must be a sequence of integers, not {type(token_ids).__name__}")
        tokens = [whole("a token id", token) for token in token_ids]
        size = self._network.config.vocabulary
        for token in tokens:
            if not 0 <= token < size:
                raise OutOfRangeError(f"token id {token} is outside the vocabulary of {size}")
        return tokens

    def _fitting(self, token_ids: Sequence[int], most: int) -> list[int]:
        tokens = self._checked(token_ids)
        require(
            len(tokens) <= most, f"the prompt's {len(tokens)} tokens do not fit the context of {self.context_length}"
        )
        return tokens


def _messages(prompt: str | Messages, chat: bool) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    listed = isinstance(prompt, Sequence) and not isinstance(prompt, bytes | bytearray)
    if not chat or not listed or not all(isinstance(item, Mapping) for item in prompt):
        raise ArgumentTypeError(f"prompt must be a string, or with chat=True a list of messages, not {prompt!r:.80}")
    return prompt
