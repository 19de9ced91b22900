"""One request's way from its body to its answer, whatever carries them."""

import asyncio
from collections.abc import AsyncGenerator

from fp4rl.chat import Tokenizer
from fp4rl.models import Decoder
from fp4rl.sampler import Sampler
from fp4rl.serving.answers import Json, Piece, form_for
from fp4rl.serving.bodies import Body
from fp4rl.serving.refusals import Refusal, require_field
from fp4rl.serving.requests import choice_count, order_for
from fp4rl.serving.settings import ServerSettings
from fp4rl.serving.text import Vocabulary
from fp4rl.serving.worker import Job, Worker


class Service:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        self.settings, self._tokenizer, self._vocabulary = settings, tokenizer, Vocabulary(tokenizer)
        self._shape = model.config
        self.worker = Worker(
            Sampler(model, settings.max_batch, settings.cache_tokens, top_tokens=settings.top_logprobs)
        )
        self.worker.probe()
        self.responses = 0
        """Those that clients are waiting for."""

    async def answer(self, body: Body) -> AsyncGenerator[list[Json], None]:
        """A stream's chunks, a step's at a time, or else the whole answer once. Closing this frees its cache."""
        count, capacity = choice_count(body), self.settings.max_batch + self.settings.max_queue
        rule = f"times the number of prompts is {count}, but this server holds {capacity} responses at most"
        require_field(count <= capacity, "n", rule)
        if self.responses + count > capacity:
            message = f"the queue is full, with {self.responses} of {capacity} responses. Try again later."
            raise Refusal(429, message, code="queue_full")
        self.responses += count
        job = None
        try:
            # A long prompt takes seconds to tokenize, during which the other streams must flow.
            order = await asyncio.to_thread(order_for, body, self._shape, self._tokenizer, self.settings)
            self.worker.submit(job := Job(order.requests, order.sampling))
            answer = form_for(body)(body, order, self._vocabulary, self.settings.served_name)
            wholes = [Piece(choice) for choice in range(count)]
            # An unstreamed answer is built step by step too, while the GPU is busy, rather than after it.
            while answer.unfinished:
                if isinstance(news := await job.news.get(), Refusal):
                    raise news
                chunks = []
                for tokens in news:
                    if (piece := answer.read(tokens)) is None:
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
