"""Errors in OpenAI's format."""

import logging
from typing import Any

from diffusiongemma_jax.core.errors import NonFiniteError, UsageError, brief

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1000  # One may quote a value of any size from the request.


class ApiError(UsageError):
    """A refusal with its HTTP status, the parameter at fault, and a code for programs."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """A mistake in the request is a 400. Anything else is logged, and is a 500."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UsageError):
            return cls(str(error))
        log.error(f"A request failed: {type(error).__name__}: {brief(error, _LONGEST_MESSAGE)}")
        return cls(str(error) if isinstance(error, NonFiniteError) else "The server failed. Its log says why.", 500)

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        param = self.param and self.param[:_LONGEST_MESSAGE]
        return {"error": {"message": str(self)[:_LONGEST_MESSAGE], "type": kind, "param": param, "code": self.code}}
