"""One request's way from its body to its answer, whatever carries them."""

import asyncio
from collections.abc import AsyncGenerator

from fp4rl.chat import Tokenizer
from fp4rl.models import Decoder
from fp4rl.sampler import Sampler
from fp4rl.serving.answers import Json, Piece, answer_class
from fp4rl.serving.protocol import ApiError, Body, require_field
from fp4rl.serving.requests import choice_count, generation_request
from fp4rl.serving.settings import ServerSettings
from fp4rl.serving.text import Detokenizer
from fp4rl.serving.worker import Job, Worker


class Service:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        self.settings = settings
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._config = model.config
        sampler = Sampler(model, settings.max_batch, settings.cache_tokens, top_tokens=settings.top_logprobs)
        self.worker = Worker(sampler)
        self.worker.probe()
        self.responses = 0
        """Those that clients are waiting for."""

    async def answer(self, body: Body) -> AsyncGenerator[list[Json], None]:
        """A stream's chunks, a step's at a time, or else the whole answer once. Closing this frees its cache."""
        count = choice_count(body)
        capacity = self.settings.max_batch + self.settings.max_queue
        rule = f"times the number of prompts is {count}, but this server holds {capacity} responses at most"
        require_field(count <= capacity, "n", rule)
        if self.responses + count > capacity:
            message = f"the queue is full, with {self.responses} of {capacity} responses. Try again later."
            raise ApiError(429, message, code="queue_full")
        self.responses += count
        job = None
        try:
            # A long prompt takes seconds to tokenize, during which the other streams must flow.
            request = await asyncio.to_thread(
                generation_request, body, self._config, self._tokenizer, self.settings
            )
            job = Job(request.choices, request.sampling)
            self.worker.submit(job)
            answer = answer_class(body)(body, request, self._detokenizer, self.settings.served_name)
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
            if job is not None:
                self.worker.cancel(job)
