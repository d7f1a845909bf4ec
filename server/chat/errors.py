"""What can go wrong with one request."""


class InvalidRequest(ValueError):
    """The caller's mistake. `param` names the field, where one is to blame."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class ContextOverflow(InvalidRequest):
    def __init__(self, limit: int, length: str, param: str) -> None:
        # Agents compact their history only if they find this wording or this code.
        message = (
            f"This model's maximum context length is {limit} tokens, which must hold the prompt and at least one "
            f"token of the reply, but the prompt has {length} tokens."
        )
        super().__init__(message, param, "context_length_exceeded")


class GenerationError(RuntimeError):
    """A valid request that the engine could not finish."""

    def __init__(self, message: str, *, retryable: bool) -> None:
        super().__init__(message)
        self.retryable = retryable
