"""An agent's long conversation takes its prompts from the cache."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.scripted import assistant, open_model, user
from support.tiny_models import TEXT, load_gguf, save_gguf, tiny

# Like Qwen's, it shows reasoning only since the user's last message, opens the next reasoning itself,
# and takes a system message only at the start.
TEMPLATE = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}"
    "{% endfor %}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.index > last.question %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}<|im_start|>assistant\n<think>"
)
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "the water"}} for name in ("read", "edit")
]


def words(chance, count):
    return " ".join(chance.choices(TEXT.split(), k=count))


def open_long(name, folder):
    metadata, tensors = load_gguf(tiny(name).gguf)
    metadata[f"{metadata['general.architecture']}.context_length"] = 8192
    return open_model(
        save_gguf(folder / "long.gguf", metadata, tensors), context=8192, chat_template=TEMPLATE
    )


def turns(chance):
    """The conversation at each of 30 requests.

    Every sixth follows a new question, and the others a result.
    """
    messages = [{"role": "system", "content": words(chance, 200)}]
    for turn in range(30):
        if turn % 6 == 0:
            messages.append(user(words(chance, 15)))
        if turn % 4 == 3:
            messages.append({"role": "system", "content": words(chance, 5)})
        yield list(messages)
        reply = assistant(words(chance, 5), reasoning_content=words(chance, 15))
        call = {"id": str(turn), "function": {"name": "read", "arguments": {"path": words(chance, 2)}}}
        result = {"role": "tool", "tool_call_id": str(turn), "content": words(chance, 25)}
        messages += [reply] if turn % 6 == 5 else [reply | {"tool_calls": [call]}, result]


@pytest.mark.parametrize("name", ["llama", "qwen3next"])
def test_most_prompt_tokens_come_from_the_cache(tmp_path, name):
    model, chance, usages = open_long(name, tmp_path), random.Random(0), []
    for turn, messages in enumerate(turns(chance)):
        usages.append(list(model.chat(messages, tools=TOOLS, max_tokens=8, seed=turn))[-1].usage)
        if turn % 2 == 0:  # such as for a title
            usages.append(
                list(model.chat(words(chance, 30), system="the title", max_tokens=4, seed=turn))[-1].usage
            )
    reused, ran = (
        sum(getattr(usage, key) for usage in usages) for key in ("reused_tokens", "prefill_tokens")
    )
    print(f"{reused / (reused + ran):.1%} of {reused + ran} prompt tokens came from the cache")
    assert reused >= 0.85 * (reused + ran)


def test_many_threads_tokenize_only_what_is_new(tmp_path, monkeypatch):
    model, conversations = open_long("llama", tmp_path), list(turns(random.Random(0)))
    pieces, lengths = model._tokenizer._pieces, []
    encode = pieces._encode
    monkeypatch.setattr(pieces, "_encode", lambda text: lengths.append(len(text)) or encode(text))
    counts = [model.count_tokens(messages, tools=TOOLS) for messages in conversations]
    assert sum(lengths) < 2 * len(str(conversations[-1]))
    lengths.clear()
    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(lambda messages: model.count_tokens(messages, tools=TOOLS), conversations))
            == counts
        )
    assert not lengths
