"""What can go wrong with one request."""

from typing import Self

MOST_CHARACTERS = 2000  # of a message, which may quote the request


class InvalidRequest(ValueError):
    """The caller's mistake. `param` names the field, where one is to blame.

    The log has the message up to its first colon or quotation mark, so the request's own words must come after one.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:MOST_CHARACTERS])
        self.param, self.code = param and param[:MOST_CHARACTERS], code


class ContextOverflow(InvalidRequest):
    is_streamed = False  # whether the request wanted a stream

    @classmethod
    def of(cls, limit: int, length: str, param: str) -> Self:
        # Agents compact their history only if they find this wording or this code.
        message = (
            f"This model's maximum context length is {limit} tokens, which must hold the prompt and at least one "
            f"token of the reply, but the prompt has {length} tokens."
        )
        return cls(message, param, "context_length_exceeded")


class GenerationError(RuntimeError):
    """A valid request that the engine could not finish."""

    def __init__(self, message: str, *, retryable: bool) -> None:
        super().__init__(message)
        self.retryable = retryable
