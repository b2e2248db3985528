"""Writes a reply as the items and events of OpenAI's /v1/responses."""

import time
from itertools import count
from typing import Any, NamedTuple

from ...events import Done, Event, Reasoning, Text, ToolCall
from ..failures import Failure
from ..query import Json, Writer, json_text, new_id, server_event
from .common import prompt_tokens, was_cut_off

FREE_TEXT = "input"  # the one argument of a custom tool, as the model sees it


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ResponseWriter(Writer):
    def __init__(self, settings: Json, callees: dict[str, Callee]) -> None:
        self._callees, self._numbers = callees, count()
        self._items: list[Json] = []
        self._part: Json | None = None  # the text of the last item, while that can grow
        self._response = settings | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }

    def start(self) -> bytes:
        return self._event("created", response=self._response) + self.keep_alive()

    def write(self, event: Event) -> bytes:
        match event:
            case Text(text):
                return self._extend("output_text", text)
            case Reasoning(text):
                return self._extend("reasoning_text", text)
            case ToolCall():
                return self._close_text() + self._call(event)
            case Done():
                status = "incomplete" if was_cut_off(event) else "completed"
                return self._close_text(status) + self._finish(event, status)
        return b""

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response)

    def fail(self, failure: Failure) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": failure.message}}
        return self._event("failed", response=self._response)

    def whole(self) -> Json:
        return self._response

    def _event(self, kind: str, **fields: Any) -> bytes:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return server_event(head | fields, named=True)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _text_event(self, kind: str, stage: str, **fields: Any) -> bytes:
        logprobs: Json = {"logprobs": []} if kind == "output_text" else {}
        return self._item_event(f"{kind}.{stage}", content_index=0, **fields, **logprobs)

    def _add_item(self, kind: str, id_prefix: str, **fields: Any) -> bytes:
        self._items.append({"type": kind, "id": new_id(id_prefix), "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close_item(self, status: str = "completed") -> bytes:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _open_text(self, kind: str) -> bytes:
        self._part = {"type": kind, "text": ""}
        if kind == "output_text":
            self._part |= {"annotations": [], "logprobs": []}
            added = self._add_item("message", "msg_", role="assistant", content=[])
        else:
            added = self._add_item("reasoning", "rs_", summary=[], content=[])
        self._items[-1]["content"].append(self._part)
        return added + self._item_event("content_part.added", content_index=0, part=self._part)

    def _extend(self, kind: str, text: str) -> bytes:
        goes_on = self._part and self._part["type"] == kind
        opening = b"" if goes_on else self._close_text() + self._open_text(kind)
        self._items[-1]["content"][0]["text"] += text
        return opening + self._text_event(kind, "delta", delta=text)

    def _close_text(self, status: str = "completed") -> bytes:
        part, self._part = self._part, None
        if not part:
            return b""
        return (
            self._text_event(part["type"], "done", text=part["text"])
            + self._item_event("content_part.done", content_index=0, part=part)
            + self._close_item(status)
        )

    def _call(self, call: ToolCall) -> bytes:
        kind, id_prefix, field, text = "function_call", "fc_", "arguments", json_text(call.arguments)
        callee = self._callees.get(call.name, Callee(call.name))
        if callee.custom:
            given = call.arguments.get(FREE_TEXT)
            kind, id_prefix, field = "custom_tool_call", "ctc_", "input"
            text = given if isinstance(given, str) else text
        names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        added = self._add_item(kind, id_prefix, call_id=call.id, **names, **{field: ""})
        self._items[-1][field] = text
        return (
            added
            + self._item_event(f"{kind}_{field}.delta", delta=text)
            + self._item_event(f"{kind}_{field}.done", name=callee.name, **{field: text})
            + self._close_item()
        )

    def _finish(self, done: Done, status: str) -> bytes:
        usage = done.usage
        self._response["status"] = status
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        self._response["usage"] = {
            "input_tokens": prompt_tokens(usage),
            "input_tokens_details": {"cached_tokens": usage.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": prompt_tokens(usage) + usage.output_tokens,
        }
        return self._event(status, response=self._response)
