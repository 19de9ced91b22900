"""Errors in the form that OpenAI's clients read."""

from typing import Any

from fp4rl.errors import Fp4rlError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Fp4rlError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def failure(cls, error: Exception) -> "Refusal":
        """The error's own message may hold another client's text, so it goes to the log alone."""
        return cls(500, f"the server failed with {type(error).__name__}. Its log has the details.")

    @classmethod
    def shutting_down(cls) -> "Refusal":
        return cls(503, "the server is shutting down.")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def require_field(holds: object, param: str, rule: str, code: str | None = None) -> None:
    """`rule` follows the field's name in the message."""
    if not holds:
        raise Refusal(400, f"{param} {rule}.", param, code)
