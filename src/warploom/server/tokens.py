"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from warploom.engine.frontend import Frontend
from warploom.server.bodies import Conversation, Message
from warploom.server.errors import ApiError
from warploom.server.objects import Body


class Query(Body):
    """A call that does not run the model."""
    def answer(self, frontend: Frontend) -> dict[str, Any]:
        raise NotImplementedError


class Tokenize(Query, Conversation):
    """Gives the ids that a call for completions would run."""

    KEYS: ClassVar = {"prompt": "prompt", "template_kwargs": "chat_template_kwargs"}

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)] | None = None
    reasoning_effort: str | None = None

    def answer(self, frontend: Frontend) -> dict[str, Any]:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "expected either prompt or messages", "prompt")
        ids: list[int] = []
        if self.messages:
            ids = frontend.tokenizer.encode_chat([*map(vars, self.messages)], self.options(self.reasoning_effort))
        elif self.prompt:
            ids = frontend.tokenizer.encode(self.prompt, self.add_special_tokens)
        return {"count": len(ids), "max_model_len": frontend.max_context, "tokens": ids}


class Detokenize(Query):
    KEYS: ClassVar = {"prompt": "tokens"}

    tokens: list[Any]

    def answer(self, frontend: Frontend) -> dict[str, Any]:
        return {"prompt": "".join(part.text for part in frontend.token_texts(self.tokens)) if self.tokens else ""}
