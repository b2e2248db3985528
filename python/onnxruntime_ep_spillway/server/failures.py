"""Why a request ends without its reply, and how each family of APIs says so."""

from typing import Any

from ..errors import ContextError, SpillwayError

_MORE_CONTEXT = "Shorten the prompt, or start the server with a larger --context."
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Failure(Exception):
    """`code` is for programs and the log, so it never holds anything that the client sent."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}


class HungUp(Failure):
    """The client has gone, so nobody can be told."""

    def __init__(self, code: str = "hung_up") -> None:
        super().__init__(499, code, "the client has gone")


class _Overflow(Failure):
    """Agents look for each API's own wording, and shorten their history when they find it."""

    def __init__(self, error: ContextError) -> None:
        message = (
            f"This model's maximum context length is {error.context} tokens. However, your messages "
            f"resulted in {error.tokens} tokens, which exceeds the context window. {_MORE_CONTEXT}"
        )
        super().__init__(400, "context_length_exceeded", message)
        self._tokens, self._most = error.tokens, error.context - 1  # a reply needs room for one token

    def for_anthropic(self) -> dict[str, Any]:
        message = f"prompt is too long: {self._tokens} tokens > {self._most} maximum. {_MORE_CONTEXT}"
        return Failure(self.status, self.code, message).for_anthropic()


def refusal(error: SpillwayError) -> Failure:
    """For what was raised while a request was checked."""
    return (
        _Overflow(error) if isinstance(error, ContextError) else Failure(400, "invalid_request", str(error))
    )
