"""/v1/models, which OpenAI and Anthropic both have."""

from datetime import UTC, datetime

from ..query import Json


def describe(name: str, context: int, created: int, anthropic: bool) -> Json:
    if not anthropic:
        # OpenAI tells no context, and clients look for it under this name.
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "spillway",
            "max_model_len": context,
        }
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


def listing(model: Json) -> Json:
    return {
        "object": "list",
        "data": [model],
        "has_more": False,
        "first_id": model["id"],
        "last_id": model["id"],
    }
