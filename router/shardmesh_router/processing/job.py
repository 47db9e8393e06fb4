"""A request that is checked against the model, and turned into what the scheduler takes."""

from array import array
from collections.abc import Mapping

from shardmesh_protos.v1.dispatch_pb2 import Submission
from shardmesh_protos.v1.tokens_pb2 import Sampling, TokenRun
from shardmesh_router.errors import ContextOverflow, Invalid, TooLong
from shardmesh_router.processing.answer import Answer, EncodedPrompt
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.grammar.specs import GrammarSpec, grammar_spec
from shardmesh_router.processing.images.sources import ImageSources, LoadedImage
from shardmesh_router.processing.text_work import in_thread, in_thread_if_large
from shardmesh_router.request import DEFAULT_MAX_TOKENS, Caller, Prompt, Request
from shardmesh_router.routing.catalog import Target

# Dividing logits by less than this would overflow, and gives greedy choices anyway.
_LOWEST_TEMPERATURE = 1e-5
# Each answer takes a copy of its prompt, bias and grammar.
_MAX_COPIED = 2**24
_MAX_COPIED_IMAGE_BYTES = 64 * 2**20
_MAX_PROMPT_LOGPROBS = 2**20
_MAX_LOGPROBS = 20  # unless the operator has set another limit


class Job:
    def __init__(self, target: Target, request: Request, caller: Caller) -> None:
        self.target, model, context = target, target.model, target.context
        params = request.params
        defaults = {k: v for k, v in model.defaults.items() if k not in params.model_fields_set}
        if (most := model.card.max_new_tokens) and (params.max_tokens or 0) > most:
            defaults["max_tokens"] = most
        if params.echo and params.prompt_logprobs is None:
            defaults["prompt_logprobs"] = params.logprobs
        self.grammar_field = request.grammar_field if params.structured_outputs else "tools"
        self.params = params.model_copy(update=defaults)
        self._model = model
        self._request = request
        self._context = context
        self._prompts: list[EncodedPrompt] = []
        self._images: list[LoadedImage] = []
        self._grammar = ""
        self._bad_words: list[tuple[int, ...]] = []
        self._caller = caller
        self._check_params()

    async def prepare(self, sources: ImageSources) -> None:
        """Do the slow part of what can refuse the request."""
        prompts, model, params = self._request.prompts, self._model, self.params
        self._images = await sources.load(model.images_of(prompts[0]))
        if self.image_bytes > _MAX_COPIED_IMAGE_BYTES:
            most = f"{_MAX_COPIED_IMAGE_BYTES >> 20} MiB"
            raise Invalid(f"n copies of the images exceed {most}. Send several requests.", "n")
        if (
            len(prompts) == 1
            and isinstance(prompts[0], array)
            and not params.echo
            and not params.bad_words
        ):
            spec = await in_thread_if_large(self._caller, self._encode_all)
        else:
            spec = await in_thread(self._caller, self._encode_all)
        if not spec:
            return
        if params.ignore_eos:
            raise Invalid("It cannot be combined with a grammar. Leave it out.", "ignore_eos")
        self._grammar = await model.grammars.build(spec, self.grammar_field)
        self._check_size(self.prompt_tokens)

    @property
    def image_bytes(self) -> int:
        """Each answer takes a copy."""
        return self._request.answer_count * sum(len(image.data) for image in self._images)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self._prompts)

    @property
    def least_length(self) -> int:
        """The shortest context in which it would be accepted."""
        longest = max(len(prompt.token_ids) for prompt in self._prompts)
        asked = 0 if self.params.stop_at_context_end else self.params.max_tokens or 0
        return longest + max(1, self.params.min_tokens, asked)

    def answers(self) -> list[Answer]:
        n, vocabulary = self.params.n, self._model.vocabulary
        return [
            Answer(index, self._prompts[index // n], self.params, vocabulary)
            for index in range(self._request.answer_count)
        ]

    def submissions(self, trace_context: Mapping[str, str]) -> list[Submission]:
        """One for each answer. A prompt in a list gets the answers that it would get alone."""
        params, sampling, submissions = self.params, self._sampling(), []
        for prompt in self._prompts:
            seed = self._model.seeds.getrandbits(63) if params.seed is None else params.seed
            first = Submission(
                token_ids=prompt.token_ids,
                max_tokens=max(1, self._max_tokens(len(prompt.token_ids))),
                priority=params.priority,
                sampling=sampling,
                trace_context=trace_context,
                cache_salt=params.cache_salt,
                grammar=self._grammar,
                client=self._caller.client,
                images=prompt.images,
                adapter=self.target.adapter.digest,
            )
            first.sampling.seed = seed
            submissions.append(first)
            for choice in range(1, params.n):
                submissions.append(Submission())
                submissions[-1].CopyFrom(first)
                submissions[-1].sampling.choice = choice
        return submissions

    def _check_params(self) -> None:
        params, request = self.params, self._request
        if params.max_tokens == 0 and not params.echo and params.prompt_logprobs is None:
            raise Invalid("It may be 0 only with echo or prompt_logprobs.", "max_tokens")
        if params.echo and isinstance(request.prompts[0], Chat):
            raise Invalid("It is not supported for chats. Leave it out.", "echo")
        self._model.check_ids(params.stop_token_ids, "stop_token_ids")
        self._model.check_ids(params.logit_bias, "logit_bias")
        self._model.check_ids(params.allowed_token_ids, "allowed_token_ids")
        if params.truncate_prompt_tokens == 0:
            raise Invalid("It must be positive, or -1 for what fits.", "truncate_prompt_tokens")
        if params.stop and not params.detokenize:
            raise Invalid("It needs detokenize to be true.", "stop")
        card = self._model.card
        most = card.max_logprobs if card.HasField("max_logprobs") else _MAX_LOGPROBS
        asked = {request.logprobs_field: params.logprobs, "prompt_logprobs": params.prompt_logprobs}
        for field, alternatives in asked.items():
            if (alternatives or 0) > most:
                raise Invalid(f"It is over the scheduler's --max-logprobs of {most}.", field)

    def _encode_all(self) -> GrammarSpec | None:
        """Returns the spec of its grammar, if it needs one."""
        tokens, spellings = 0, map(self._model.spellings, self.params.bad_words)
        self._bad_words = sorted(set[tuple[int, ...]]().union(*spellings))
        for prompt in self._request.prompts:
            self._prompts.append(self._encode(prompt))
            tokens += len(self._prompts[-1].token_ids)
            self._check_size(tokens)
        constraint, markup = self.params.structured_outputs, self._prompts[0].markup
        return grammar_spec(constraint, markup, self._model.vocabulary)

    def _encode(self, given: Prompt) -> EncodedPrompt:
        model, params, field = self._model, self.params, self._request.prompt_field
        if isinstance(given, array):
            prompt = EncodedPrompt(given)
        else:
            prompt = model.encode(given, self._context, params, self._images)
        if not given or not prompt.token_ids:
            raise Invalid("It is empty. Give at least one token.", field)
        if len(prompt.token_ids) > (kept := self._kept_tokens(len(prompt.token_ids))):
            if prompt.images:
                raise Invalid("It cannot cut a prompt that has images.", "truncate_prompt_tokens")
            prompt = prompt._replace(token_ids=prompt.token_ids[-kept:])
            given = array("q")  # so that the echo is of what was kept
        if params.min_tokens > (most := self._max_tokens(len(prompt.token_ids))):
            raise TooLong(f"It is over the {most} tokens that the answer may have.", "min_tokens")
        model.check_ids(prompt.token_ids, field)
        if not params.echo:
            return prompt
        return prompt._replace(
            echo=given if isinstance(given, str) else model.decode(prompt.token_ids)
        )

    def _kept_tokens(self, prompt_tokens: int) -> int:
        if (most := self.params.truncate_prompt_tokens) == -1:
            return max(1, self._context - max(1, self.params.max_tokens or 0))
        return most or prompt_tokens

    def _check_size(self, prompt_tokens: int) -> None:
        params, fix = self.params, "Send several requests."
        each = len(self._grammar) + len(params.logit_bias) + len(params.allowed_token_ids)
        each += sum(map(len, self._bad_words))
        if params.n * (prompt_tokens + each * len(self._prompts)) > _MAX_COPIED:
            limit = f"n copies of the prompts, token lists and grammar exceed {_MAX_COPIED} items."
            raise Invalid(f"{limit} {fix}", "n")
        per_token = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
        if params.n * prompt_tokens * per_token > _MAX_PROMPT_LOGPROBS:
            limit = f"A request may get at most {_MAX_PROMPT_LOGPROBS}, counting alternatives."
            raise Invalid(f"{limit} {fix}", "prompt_logprobs")

    def _max_tokens(self, prompt_tokens: int) -> int:
        request, asked, room = self._request, self.params.max_tokens, self._context - prompt_tokens
        if room < (0 if asked == 0 else 1):
            raise ContextOverflow(self._context, prompt_tokens, asked or 1, request.prompt_field)
        if asked is None:
            usual = max(DEFAULT_MAX_TOKENS, self.params.min_tokens)
            room = min(room, self._model.card.max_new_tokens or room)
            return room if isinstance(request.prompts[0], Chat) else min(room, usual)
        if asked > room and not self.params.stop_at_context_end:
            raise ContextOverflow(self._context, prompt_tokens, asked, request.max_tokens_field)
        return min(asked, room)

    def _sampling(self) -> Sampling:
        params, model = self.params, self._model
        ends = model.grammar_eos_token_ids if self._grammar else model.eos_token_ids
        has_padding = model.vocabulary.size < model.card.vocab_size
        return Sampling(
            temperature=params.temperature if params.temperature >= _LOWEST_TEMPERATURE else 0,
            top_k=params.top_k if 0 < params.top_k < model.card.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            logit_bias=params.logit_bias,
            stop_token_ids=sorted({*([] if params.ignore_eos else ends), *params.stop_token_ids}),
            min_tokens=params.min_tokens,
            allowed_token_ids=params.allowed_token_ids,
            bad_words=[TokenRun(token_ids=word) for word in self._bad_words],
            first_padding=model.vocabulary.size if has_padding else 0,
        )
