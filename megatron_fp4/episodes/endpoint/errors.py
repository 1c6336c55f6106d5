"""The errors that the endpoint returns, in OpenAI's form."""

from typing import Any


class ApiError(Exception):
    """Ends a call with the HTTP `status`. `param` names the request's field that is at fault."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        fields = {"type": "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **fields}}


def invalid_key() -> ApiError:
    message = "The API key is wrong, or its episode has ended. Use the episode's chat.api_key."
    return ApiError(message, 401, "invalid_api_key")
