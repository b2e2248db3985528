"""Runs `spillway serve` on the loopback, and a scripted model for it that has one reply for each cue."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from support.scripted import CONTROL, USER_DEFINED, Scripted
from support.tiny_models import COMMAND

CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES = [
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
]
GREETING, THOUGHT, CONCLUSION, THANKS = "Hello, wörld 🌊!", "Two and two.", "Four.", "All done."
CODE = "def f():\n    return 1\n"
CALLS = [("write", {"text": CODE, "line": 3}), ("look", {"city": "Oslo"})]
PATCH = "*** Begin Patch\n  two spaces\n*** End Patch"
PARAMETERS = {
    "write": {"type": "object", "properties": {"text": {"type": "string"}, "line": {"type": "integer"}}},
    "look": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}

# It ends in the cue that the conversation asks for. `shown` keeps an agent's long prompt short.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ (tool | tojson)[:SHOWN] }}
{% endfor %}Call one so: <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ (m.content or '')[:SHOWN] }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% set asked = (messages | selectattr('role', 'eq', 'user') | list or messages)[-1].content %}
{%- if messages | selectattr('role', 'eq', 'tool') | list %}<|cue:thanks|>
{%- elif asked in CUES and (asked != 'think' or enable_thinking is not false) %}<|cue:{{ asked }}|>
{%- elif tools %}<|cue:calls|>
{%- else %}<|cue:greet|>{% endif %}"""


def call_pieces(calls):
    """No token may come twice in a script, so only the first call's tags are tokens of their own."""
    bodies = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    return ["<tool_call>", "\n" + "\n</tool_call>\n<tool_call>\n".join(bodies) + "\n", "</tool_call>"]


def scripted_model(folder, calls=CALLS, shown=100_000):
    """A user's message that is a cue's name gets that script. As a raw prompt, "~" goes on for ever too."""
    scripts = {
        "greet": ["Hello", ", wörld", " 🌊", "!"],
        "think": ["<think>", "Two and", " two.", "</think>", CONCLUSION],
        "calls": call_pieces(calls),
        "patch": [
            f"<tool_call>\n{json.dumps({'name': 'patch', 'arguments': {'input': PATCH}})}\n</tool_call>"
        ],
        "thanks": [THANKS],
        "endless": ["~"],
        "flood": ["#" * 900],
        "break": [],
    }
    chain = [token for cue, script in scripts.items() for token in (f"<|cue:{cue}|>", *script, "<|im_end|>")]
    marked = {token: CONTROL if token.startswith("<|") else USER_DEFINED for token in chain if len(token) > 1}
    template = TEMPLATE.replace("SHOWN", str(shown)).replace("CUES", repr(list(scripts)))
    model = Scripted(folder, chain, marked, template, {"llama.context_length": 2**17})
    model.head *= 10  # so that sampling follows the script too
    for repeated in (model.ids["~"], model.ids[scripts["flood"][0]]):
        model.head[:, repeated], model.head[repeated, repeated] = 0, 20
    model.head[[*b" \t\r\n", model.ids["<|cue:break|>"]]] = -1  # where a grammar leaves it a choice
    model.head[0, model.ids["<|cue:break|>"]] = 3e38  # its logits overflow
    return model.save().rename(folder / "scripted.gguf")


def body_for(route, text, **more):
    """The least that each API takes."""
    field = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
    if route == RESPONSES and "max_tokens" in more:
        more["max_output_tokens"] = more.pop("max_tokens")
    return field.get(route, {"messages": [{"role": "user", "content": text}]}) | more


def events_in(stream):
    lines = [line.removeprefix(b"data: ") for line in stream.splitlines() if line.startswith(b"data: ")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return outcome


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Client:
    """Plain HTTP to a port on the loopback, and the official clients."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=200)

    def anthropic(self, key="none"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=200)

    def send(self, route, body=None, headers=None, method=None):
        """Returns the connection, whose response is yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), route, data, headers)
        return connection

    def ask(self, *request, **more):
        """Returns the response, with its body in `data`."""
        with contextlib.closing(self.send(*request, **more)) as connection:
            response = connection.getresponse()
            response.data = response.read()
        return response

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics").data.decode())
        return {
            " ".join([sample.name.removeprefix("spillway_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def load(self):
        metrics = self.metrics()
        return metrics["requests_running"], metrics["requests_waiting"]


class Served(Client):
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        super().__init__(int(wait_until(self._find_port, 500)[1]))

    def _find_port(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"at http://127\.0\.0\.1:(\d+)\n", self.log())

    def log(self):
        return self._log_file.read_text()


@contextlib.contextmanager
def serving(model, *flags, **environment):
    command = [*COMMAND, "serve", model, "--device", "cpu", "--cpu-threads", 1, "--port", 0, *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment
        )
        try:
            yield Served(process, Path(log.name))
        finally:
            process.kill()
            process.wait()
