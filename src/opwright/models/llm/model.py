"""A language model, from text to text."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import Device
from opwright.errors import ArgumentTypeError, Error, OutOfRangeError, require
from opwright.models.llm.chat import Chat
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.controls.answer import Answer, Conventions
from opwright.models.llm.controls.request import Request, whole
from opwright.models.llm.engine.engine import Engine, Status
from opwright.models.llm.engine.options import Options
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.engine.warm_up import warm_up
from opwright.models.llm.generation import Generation, finish_all, start
from opwright.models.llm.network import Network
from opwright.models.llm.runner import Runner
from opwright.models.llm.sequence import TokenSequence
from opwright.models.llm.vision.encoder import ImageEncoder
from opwright.models.llm.vision.prompt import Prompt, Rewrite, prompt_with_images
from opwright.models.tokenizers.chat import checked_arguments, encode_chat
from opwright.models.tokenizers.messages import Messages
from opwright.models.tokenizers.tokenizer import Tokenizer


class LanguageModel:
    """Get one from `ow.models.load`. Generations that are read at the same time run as one batch."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: Network,
        device: Device,
        cache_dtype: str,
        images: ImageEncoder,
        options: Options | None = None,
        draft: Runner | None = None,
    ) -> None:
        options = options or Options()
        self.device = device
        #: Whether a message may name an image by its path. Switch it off if messages come from strangers.
        self.local_images = True
        #: The most tokens that a prompt and its answer can have together.
        self.context_length = min(network.architecture.context, options.cache_tokens or network.architecture.context)
        #: The bytes of weights that each generated token reads.
        self.bytes_per_token = int(sum(x.nbytes * checkpoint.slots[name].used for name, x in network.weights.items()))
        self._checkpoint = checkpoint
        self._network = network
        self._vocabulary = network.architecture.vocabulary
        self._cache_dtype = cache_dtype
        self._images = images
        self._runner = Runner(network, cache_dtype)
        self._engine = Engine(network, self._runner, options, draft)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, with the start token if the model uses one."""
        return self._checkpoint.tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int], special: bool = False) -> str:
        """The text of the ids. Control tokens are left out, unless `special` asks for their text too."""
        return self._checkpoint.tokenizer.decode(self._checked(token_ids), show_special=special)

    def logits(self, token_ids: Sequence[int]) -> NDArray[Any]:
        """The float32 logits after each token, as [tokens, vocabulary], from an empty context."""
        tokens = self._fitting(token_ids, self.context_length)
        context = self._runner.context()
        context.extend(tokens)
        with self._engine.room_for(context):
            return self._runner.every(context, "logits", len(tokens))

    def sequence(self) -> TokenSequence:
        """Begin an empty sequence of tokens, to feed, rewind and fork."""
        return TokenSequence(self, self._runner.context())

    def generate(
        self,
        prompt: str | Messages | Sequence[int],
        max_tokens: int = 128,
        temperature: float = 0.0,
        chat: bool = True,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> Generation:
        """Yield the answer as it comes, until the model or a `stop` string ends it, or `max_tokens` or the context do.

        With `chat` the prompt goes through the model's chat template, and may be a list of messages with a "role"
        and a "content". `template_args` are more variables for the template, such as `enable_thinking`. Text that
        spells a control token stays text there, unless `parse_special` is on. Without `chat` it is always parsed.
        A prompt of token ids is taken as it is. If the model sees images, a content may have `image_url` parts.

        A temperature of 0 takes the likeliest token. `top_k=0`, `top_p=1` and `min_p=0` keep every token. The penalties
        and `logit_bias` change the logits first. `logprobs` is how many alternatives to report for each token.

        One of `json_schema`, `regex` and `grammar` (Lark or GBNF) may say what the text must be like. `tools` have
        OpenAI's form, and `tool_choice` is "auto", "none", "required" or the tool that must be called.
        """
        request = Request.checked(
            self._vocabulary,
            max_tokens,
            ignore_eos,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            logprobs=logprobs,
            stop=stop,
            json_schema=json_schema,
            regex=regex,
            grammar=grammar,
            tools=tools,
            tool_choice=tool_choice,
        )
        chat = chat and not _is_token_ids(prompt)
        require(
            chat or not template_args,
            f"template_args {template_args!r:.80} need chat=True and a prompt of text, which use the template",
        )
        if chat:
            ready = self._chat_prompt(_messages(prompt), request, template_args, parse_special)
        else:
            ready = Prompt(self._raw(prompt))
        return start(self._engine, Stream(ready, self._answer(ready.tokens, request, chat), is_turn=chat))

    def generate_many(
        self, prompts: Iterable[str | Messages | Sequence[int]], *arguments: Any, **controls: Any
    ) -> list[Generation]:
        """Answer all the prompts as one batch, and return their finished generations in order.

        The other arguments are those of `generate`, and hold for each. A prompt that is refused fails the call at once.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentTypeError(f"prompts must be a list of prompts, not {prompts!r:.80}")
        generations = []
        for number, prompt in enumerate(prompts):
            try:
                generations.append(self.generate(prompt, *arguments, **controls))
            except Error as error:
                error.add_note(f"It is about prompts[{number}].")
                raise
        finish_all(generations)
        return generations

    def warm_up(self) -> None:
        """Allocate the cache and compile the plans for every size of batch, so that no generation waits for either."""
        warm_up(self._engine, self.context_length)

    def status(self) -> Status:
        """How many generations run and wait, how full the cache is, and counts of the tokens so far."""
        return self._engine.status()

    def chat(self, system: str | None = None) -> Chat:
        """Begin a conversation, which keeps its cache from turn to turn."""
        return Chat(self, self._runner.context(), system)

    @cached_property
    def _conventions(self) -> Conventions:
        return Conventions(self._checkpoint.tokenizer, self._vocabulary)

    def _chat_prompt(
        self, messages: Messages, request: Request, template_args: Mapping[str, Any] | None, parse_special: bool
    ) -> Prompt:
        tools = request.toolbox.definitions
        arguments = checked_arguments(template_args)
        require(not (tools and "tools" in arguments), "tools cannot be given in template_args too")

        def encode(tokenizer: Tokenizer, messages: Messages, rewrite: Rewrite | None) -> list[int]:
            fitted, variables = self._conventions.prompter.fitted(messages, tools)
            return encode_chat(tokenizer, fitted, arguments | variables, parse_special, rewrite)

        tokenizer = self._checkpoint.tokenizer
        return prompt_with_images(messages, tokenizer, encode, self._images, self.context_length - 1, self.local_images)

    def _raw(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, str) and not _is_token_ids(prompt):
            raise _bad_prompt(prompt)
        return self.tokenize(prompt) if isinstance(prompt, str) else self._checked(prompt)

    def _answer(self, tokens: list[int], request: Request, chat: bool) -> Answer:
        """All that can refuse a prompt or a grammar is here."""
        require(self._fitting(tokens, self.context_length - 1), "the prompt is empty")
        self._checkpoint.check_generation(len(tokens))
        biases = {**request.sampling.logit_bias, **dict.fromkeys(self._checkpoint.suppressed, -np.inf)}
        request = request._replace(sampling=request.sampling._replace(logit_bias=biases))
        if not (request.ignore_eos or request.is_constrained):
            request = request._replace(stops=(*request.stops, *self._checkpoint.stop_strings))
        most = min(request.max_tokens, self.context_length - len(tokens))
        return Answer(self._conventions, request, tokens, most, chat)

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        listed = token_ids.ndim > 0 if isinstance(token_ids, np.ndarray) else isinstance(token_ids, Sequence)
        if not listed or isinstance(token_ids, str):
            raise ArgumentTypeError(f"token_ids must be a sequence of integers, not {type(token_ids).__name__}")
        tokens = [token if type(token) is int else whole("a token id", token) for token in token_ids]
        size = self._vocabulary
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


def _is_token_ids(prompt: Any) -> bool:
    if isinstance(prompt, np.ndarray):
        return prompt.dtype.kind in "iu"
    return isinstance(prompt, list | tuple | range) and any(isinstance(item, int | np.integer) for item in prompt[:1])


def _messages(prompt: Any) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    listed = isinstance(prompt, Sequence) and not isinstance(prompt, bytes | bytearray)
    if not listed or not all(isinstance(item, Mapping) for item in prompt):
        raise _bad_prompt(prompt)
    return list(prompt)


def _bad_prompt(prompt: Any) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"prompt must be a string, token ids, or with chat=True a list of messages, not {prompt!r:.80}"
    )
