"""The file that /save writes and /load reads: JSON, with messages as `Model.chat` takes them."""

import json
from pathlib import Path
from typing import Any

from ..errors import SpillwayError
from ..sources.checks import Fields, blaming, require
from ..sources.files import overwriting, replacing
from ..sources.json_files import read_json
from .conversation import Conversation, Turn

_FORMAT, _VERSION = "spillway-conversation", 1


def _content(message: dict[str, Any], role: str) -> str:
    fields = Fields(message)
    require(fields.get("role", str) == role, "its messages must alternate between user and assistant")
    return fields.get("content", str)


def read_conversation(path: Path) -> Conversation:
    with blaming(path):
        require(path.is_file() or not path.exists(), "is not a regular file")
        path.stat()
        try:
            fields = Fields(read_json(path))
        except SpillwayError as error:
            raise SpillwayError(f"is not a saved conversation ({error})") from error
        require("format" in fields and fields.get("format", object) == _FORMAT, "is not a saved conversation")
        version = fields.get("version", int)
        require(
            version == _VERSION, f"has version {version} of the format, but this Spillway reads {_VERSION}"
        )
        messages, conversation = fields.items("messages", dict), Conversation()
        if messages and messages[0].get("role") == "system":
            conversation.system = _content(messages.pop(0), "system")
        require(len(messages) % 2 == 0, "each of the user's messages needs an answer")
        for asked, answered in zip(messages[::2], messages[1::2], strict=True):
            reasoning = Fields(answered).get("reasoning_content", str, "")
            conversation.turns.append(
                Turn(_content(asked, "user"), _content(answered, "assistant"), reasoning)
            )
    return conversation


def write_conversation(conversation: Conversation, path: Path, model_name: str, *, overwrite: bool) -> None:
    messages = [] if conversation.system is None else [{"role": "system", "content": conversation.system}]
    messages += [message for turn in conversation.turns for message in turn.messages()]
    saved = {"format": _FORMAT, "version": _VERSION, "model": model_name, "messages": messages}
    text = json.dumps(saved, indent=2, ensure_ascii=False) + "\n"
    with (overwriting if overwrite else replacing)(path) as partial, blaming(path):
        # A lone surrogate, from bytes that were not UTF-8, becomes its escape in JSON.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
