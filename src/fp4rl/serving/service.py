"""One request's way from its body to its answer, whatever carries them."""

from collections.abc import AsyncGenerator

from fp4rl.backends import PAGE_TOKENS
from fp4rl.backends.memory import free_bytes
from fp4rl.chat import Tokenizer
from fp4rl.errors import require_setting
from fp4rl.models import Decoder
from fp4rl.sampler import Sampler
from fp4rl.serving.answers import Json, Piece, answer_class
from fp4rl.serving.fields import ApiError
from fp4rl.serving.protocol import Body
from fp4rl.serving.requests import GenerationRequest, RequestBuilder
from fp4rl.serving.settings import ServerSettings
from fp4rl.serving.worker import Job, Worker


def _require_room_for_cache(model: Decoder, settings: ServerSettings) -> None:
    """The cache grows on demand, so a limit beyond the memory would let one request exhaust it."""
    if settings.cache_tokens is None:
        return
    usable = min(settings.cache_tokens, settings.max_batch * model.config.max_positions)
    page_bytes = sum(pool.page_bytes for pool in model.new_cache().pools if not pool.use.holds_states)
    fitting = free_bytes(model.device) // max(page_bytes, 1) * PAGE_TOKENS
    rule = f"be at most {fitting} to fit in memory. Lower it or --max-batch, or leave it out"
    require_setting(settings, "cache_tokens", usable <= fitting, rule)


class Service:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        _require_room_for_cache(model, settings)
        self.settings = settings
        self._builder = RequestBuilder(model.config, tokenizer, settings)
        sampler = Sampler(
            model,
            settings.max_batch,
            settings.cache_tokens,
            top_tokens=settings.top_logprobs,
            speculate=settings.speculate,
        )
        self.worker = Worker(sampler)
        self.worker.probe()
        self.responses = 0
        """Those that clients are waiting for."""

    def prepare(self, kind: type[Body], raw: bytearray) -> GenerationRequest:
        """Any thread may call this."""
        return self._builder.build(kind.parse(raw))

    async def answer(self, request: GenerationRequest) -> AsyncGenerator[list[Json], None]:
        """A stream's chunks, a step's at a time, or else the whole answer once. Closing this frees its cache."""
        body = request.body
        count = len(request.choices)
        capacity = self.settings.capacity
        if self.responses + count > capacity:
            message = f"the queue is full, with {self.responses} of {capacity} responses. Try again later."
            raise ApiError(429, message, code="queue_full")
        prompt_alternatives = body.alternatives()[1] if request.echoes else None
        job = Job(request.choices, request.sampling, prompt_alternatives)
        self.responses += count
        try:
            self.worker.submit(job)
            answer = answer_class(body)(request, self._builder.detokenizer, self.settings.served_name)
            wholes = [Piece(choice) for choice in range(count)]
            # An unstreamed answer is built step by step too, while the GPU is busy, rather than after it.
            while answer.unfinished:
                outputs = await job.outputs.get()
                if isinstance(outputs, ApiError):
                    raise outputs
                chunks = []
                for tokens in outputs:
                    piece = answer.read(tokens)
                    if piece is None:
                        continue
                    if piece.finish_reason and not tokens.is_last:
                        self.worker.cancel(job, piece.choice)
                    if body.stream:
                        chunks += answer.chunks(piece)
                    else:
                        wholes[piece.choice].extend(piece)
                if chunks:
                    yield chunks
            yield answer.last_chunks() if body.stream else [answer.whole(wholes)]
        finally:
            self.responses -= count
            self.worker.cancel(job)
