"""The body of `/v1/responses`. Nothing is stored, so its items are the whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from warploom.engine.frontend import Frontend
from warploom.engine.outputs import OutputProcessor
from warploom.engine.parsing.tools import ToolCall
from warploom.server.bodies import Conversation, Count, Generation, Schema, schema_of
from warploom.server.objects import Object


class _Item(BaseModel):
    """Clients send output items back whole, with ids, statuses and fields of their own, which change no answer."""

    model_config = ConfigDict(strict=True, extra="ignore")


class Part(_Item):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


def _parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else [] if value is None else value


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_parts)]


def _joined(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


def _items(value: Any) -> Any:
    listed = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(listed, list):
        return listed
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in listed]


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Object):
    format: Format = Format()


class Reasoning(Object):
    effort: str | None = None
    summary: str | None = None  # There is none: the reasoning comes whole.


class ResponsesBody(Generation, Conversation):
    KEYS: ClassVar = {
        "prompt": "input", "messages": "input", "json_schema": "text.format", "template_kwargs": "chat_template_kwargs",
        "reasoning_effort": "reasoning.effort"
    }

    input: Annotated[list[Item], Field(min_length=1, fail_fast=True), BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = []
    metadata: dict[str, Any] = {}

    @property
    def may_compile(self) -> bool:
        return super().may_compile or bool(self.tools) or self.text.format.type != "text"

    def prepare(self, frontend: Frontend) -> list[OutputProcessor]:
        schema = schema_of(self.text.format.type, self.text.format, "text.format.schema")
        [params] = self._params(max_tokens=self.max_output_tokens or frontend.max_context, json_schema=schema)
        prompt = frontend.tokenizer.encode_chat(self._messages(), self.options(self.reasoning.effort))
        return [frontend.make_request(prompt, params)]

    def _messages(self) -> list[dict[str, Any]]:
        """The items of one answer, which are its reasoning, its text and its calls, make one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def answer(is_new: bool = False) -> dict[str, Any]:
            if is_new or not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            last = messages[-1] if messages else {}
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
            elif isinstance(item, CallItem):
                answer().setdefault("tool_calls",
                                    []).append(ToolCall(item.name, item.arguments, item.call_id).as_dict())
            elif isinstance(item, ReasoningItem):
                if reasoning := _joined(item.content or item.summary):
                    answer(is_new=True)["reasoning_content"] = reasoning
            elif item.role == "assistant":
                answer(is_new=bool(last.get("content")))["content"] = _joined(item.content)
            elif item.role != "user" and len(messages) == 1 and last["role"] == "system":  # Most templates take one.
                last["content"] += "\n\n" + _joined(item.content)
            else:
                messages.append({"role": item.role, "content": _joined(item.content)})
        return messages
