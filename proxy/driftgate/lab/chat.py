"""The parts of a request that shape a conversation: messages, tools and the format of the reply."""

from typing import Any, Literal

from pydantic import Field

from driftgate.lab.bodies import Addressed, ApiError, Body
from driftgate.lab.checkpoint import Message, Tokenizer
from driftgate.lab.grammar import Pattern
from driftgate.lab.hermes import call_pattern, write_call
from driftgate.lab.schema import ANY_OBJECT, SchemaError, compile_schema


class Function(Body):
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$')
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function | None = None
    """If None, the tool is shown in the prompt but cannot be called."""


class NamedChoice(Body):
    function: Function


class Invocation(Body):
    name: str
    arguments: str = "{}"


class ToolCall(Body):
    function: Invocation


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: str
    content: str | list[TextPart] = ""
    tool_calls: list[ToolCall] = Field(default=[])

    @property
    def turn(self) -> Message:
        text = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        calls = "".join(write_call(call.function.name, call.function.arguments) for call in self.tool_calls)
        return {"role": self.role, "content": text, "calls": calls}


class Conversation(Addressed):
    messages: list[ChatMessage] = Field(default=[])
    tools: list[Tool] = Field(default=[])
    add_generation_prompt: bool = True

    def render(self, tokenizer: Tokenizer, flatten_schemas: bool = False) -> list[int]:
        if not self.messages:
            raise ApiError("At least one message is required.", "messages")
        turns = [message.turn for message in self.messages]
        try:
            tools = [tool.model_dump(mode="json", exclude_none=True) for tool in self.tools]
            for tool in tools if flatten_schemas else ():
                for inner in tool.get("function", {}).get("parameters", {}).get("properties", {}).values():
                    inner.pop("properties", None)
            text = tokenizer.render(turns, self.add_generation_prompt, tools)
        except (TypeError, ValueError) as error:
            raise ApiError(f"The chat template cannot render this request: {error}") from None
        return tokenizer.encode(text)


class JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def pattern(self) -> "Pattern | None":
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError("The type `json_schema` needs the field `json_schema`.", "response_format")
        return _compile(self.json_schema.definition, "response_format")


def forced_call(tools: list[Tool], choice: str | NamedChoice) -> Pattern:
    """The pattern for a `tool_choice` that is "required" or names a function."""
    functions = [tool.function for tool in tools if tool.function]
    if isinstance(choice, NamedChoice):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise ApiError("`tool_choice` matches nothing in `tools`.", "tool_choice")
    schemas = {function.name: {"type": "object"} | (function.parameters or {}) for function in functions}
    if any(schema["type"] != "object" for schema in schemas.values()):
        raise ApiError("A function's `parameters` must describe an object.", "tools")
    return call_pattern({name: _compile(schema, "tools") for name, schema in schemas.items()})


def _compile(schema: dict[str, Any], param: str) -> Pattern:
    try:
        return compile_schema(schema)
    except SchemaError as error:
        raise ApiError(f"The lab cannot enforce this schema: {error}.", param) from None
