"""What all parts of a request share: strict reading, and errors in the form that OpenAI's clients read."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from fp4rl.errors import Fp4rlError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_MOST_FIELDS = 100


class ApiError(Fp4rlError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def failure(cls, error: Exception) -> "ApiError":
        """The error's own message may hold another client's text, so it goes to the log alone."""
        return cls(500, f"the server failed with {type(error).__name__}. Its log has the details.")

    @classmethod
    def shutting_down(cls) -> "ApiError":
        return cls(503, "the server is shutting down.")

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def require_field(holds: object, param: str, rule: str, code: str | None = None) -> None:
    """`rule` follows the field's name in the message."""
    if not holds:
        raise ApiError(400, f"{param} {rule}.", param, code)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # pydantic would make an error of each.
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"has more than {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}
