"""Builds the messages and tools of `Model.chat`, for the APIs that send them in other pieces."""

from .query import Json

BETWEEN_PARTS = "\n"
_BETWEEN_MESSAGES = "\n\n"


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def think_for(effort: str | None) -> bool | str | None:
    return False if effort == "none" else effort


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._instructions: list[str] = []

    def add(self, role: str, text: str) -> None:
        """Many templates show only one system message, so those at the start become one.

        A later one stays in its place. Moving it to the start would change the prompt that the cache holds.
        """
        role = "system" if role == "developer" else role
        if role == "system" and not self.messages:
            self._instructions.append(text)
        else:
            self.messages.append({"role": role, "content": text})

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def add_to_reply(self, field: str, text: str) -> None:
        """`field` is "content" or "reasoning_content"."""
        reply = self._reply()
        reply[field] = BETWEEN_PARTS.join(filter(None, [reply.get(field), text]))

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
        self._reply().setdefault("tool_calls", []).append(call)

    def finish(self) -> list[Json]:
        system = _BETWEEN_MESSAGES.join(filter(None, self._instructions))
        return [{"role": "system", "content": system}, *self.messages] if system else self.messages

    def _reply(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add("assistant", "")
        return self.messages[-1]
