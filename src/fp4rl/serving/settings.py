"""The model that replies, how its conversations are written, and a server's limits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.messages import Message
from fp4rl.errors import UsageError, require_at_least, require_setting, required
from fp4rl.models import Decoder
from fp4rl.models.settings import TrainedModelSettings
from fp4rl.sampler.settings import SpeculationSettings
from fp4rl.serving.fields import ApiError
from fp4rl.tasks import PromptSettings
from fp4rl.tasks.rewards.settings import RewardSettings

_LARGEST_BATCH = 2**16
_HOST_NAME = re.compile(r"[\w.-]+|[0-9a-fA-F:]*:[0-9a-fA-F]*:[0-9a-fA-F:]*")


def require_unicode(field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{field} is not UTF-8 text, from character {error.start + 1} on.") from None


@dataclass(frozen=True, kw_only=True)
class ChatSettings(SpeculationSettings, TrainedModelSettings):
    system_prompt: str | None = None
    """The first turn of each chat that has no system turn of its own."""
    chat_template: bool = True
    """Write conversations with the model's chat template, if it has one."""
    template_options: tuple[str, ...] = ()
    """NAME=VALUE pairs for the chat template, such as enable_thinking=false."""
    stop: tuple[str, ...] = ()
    """Texts that end a chat's reply, and stay in it."""
    max_new_tokens: int = 1024
    """The limit of a chat's reply, within the model's positions. A request to a server may state its own."""

    def __post_init__(self) -> None:
        for part in (TrainedModelSettings, SpeculationSettings):
            part.__post_init__(self)
        require_at_least(self, 1, "max_new_tokens")
        require_unicode("system_prompt", self.system_prompt or "")
        self.stop_texts()
        self.parsed_template_options()

    def stop_texts(self) -> tuple[str, ...]:
        return RewardSettings(stop=self.stop).stop_texts()

    def parsed_template_options(self) -> dict[str, Any]:
        return PromptSettings(template_options=self.template_options).parsed_template_options()

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return ChatFormat(tokenizer, (), self.chat_template, self.parsed_template_options())

    def encode_chat(self, tokenizer: Tokenizer, messages: Sequence[Message]) -> tuple[int, ...]:
        return self.chat_format(tokenizer).prompts([messages])[0]

    def load(self) -> tuple[Decoder, Tokenizer]:
        required("model", self.model or self.adapter)
        source = self.origin()
        tokenizer = source.load_tokenizer()
        # An option that the template does not know is refused before the weights are read.
        self.encode_chat(tokenizer, [{"role": "user", "content": "Hello"}])
        return self.load_frozen(source), tokenizer


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ChatSettings):
    host: str = "127.0.0.1"
    """The address to listen on. By default only this machine can connect."""
    port: int = 8000
    """0 takes any free port."""
    api_key: str | None = None
    """The key that clients must send. FP4RL_API_KEY sets it too, and does not show in the list of processes."""
    allow_no_key: bool = False
    """Listen without a key on an address that other machines can reach."""
    allowed_hosts: tuple[str, ...] = ()
    """Further names that a request may have in its Host and Origin headers, such as a proxy's."""
    name: str | None = None
    """What clients call the model. By default, --model as it was typed."""
    max_batch: int = 256
    """The most responses that are decoded at once."""
    max_queue: int = 4096
    """The most responses that may wait beyond those."""
    max_request_responses: int = 1024
    """The most responses that one request may ask for: its prompts times n."""
    max_request_tokens: int = 2**22
    """The most tokens that one request may hold: each response's prompt and max_tokens, summed."""
    max_body_mib: int = 16
    """The largest request."""
    max_connections: int | None = None
    """The most open connections. By default 1,024, or as many as the limit on open files allows."""
    client_timeout: float = 30.0
    """The seconds that a client may take to send a request, or to read what is waiting for it."""
    cache_tokens: int | None = None
    """The cache's limit. By default, what fits in the free memory."""
    top_logprobs: int = 0
    """How many of the likeliest tokens a request may ask for at each position. Any at all slow every step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(self, "host", self.host, "be an address")
        require_setting(self, "port", 0 <= self.port < 2**16, "be from 0 to 65535")
        require_at_least(self, 1, "max_batch", "max_body_mib", "cache_tokens", "max_connections")
        require_at_least(self, 1, "max_request_responses", "max_request_tokens")
        require_at_least(self, 0.1, "client_timeout")
        require_setting(self, "max_batch", self.max_batch <= _LARGEST_BATCH, f"be at most {_LARGEST_BATCH}")
        are_names = all(map(_HOST_NAME.fullmatch, self.allowed_hosts))
        require_setting(
            self, "allowed_hosts", are_names, "hold names or addresses, without a scheme or a port"
        )
        require_at_least(self, 0, "max_queue", "top_logprobs")
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise UsageError("api_key must be one or more ASCII letters, digits or signs, without spaces.")

    @property
    def capacity(self) -> int:
        """The most responses that the server holds."""
        return self.max_batch + self.max_queue

    @property
    def served_name(self) -> str:
        return self.name or self.adapter or self.model or "model"

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.served_name):
            message = f"model is {name!r:.200}, but this server has only {self.served_name!r}."
            raise ApiError(404, message, "model", "model_not_found")
