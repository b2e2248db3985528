"""A small template and vocabulary for each syntax of tool calls, and some tools."""

from support.scripted import CHATML, CONTROL, USER_DEFINED, Scripted

HARMONY_MARKS = [
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|constrain|>",
]
THINK = dict.fromkeys(("<think>", "</think>"), USER_DEFINED)
TOOL_CALL = dict.fromkeys(("<tool_call>", "</tool_call>"), USER_DEFINED)
GLM = dict.fromkeys(("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"), USER_DEFINED)
MINIMAX = dict.fromkeys(("<minimax:tool_call>", "</minimax:tool_call>"), USER_DEFINED)
GEMMA = dict.fromkeys(
    ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<tool_response|>"), USER_DEFINED
)
KIMI = [
    f"<|tool_{words}|>"
    for words in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
]
DEEPSEEK = [
    f"<\uff5ctool▁{words}\uff5c>" for words in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
DSML = "\uff5cDSML\uff5c"


def dsml(name, calls):
    """Each call is a list of (key, whether it is a string, text)."""

    def tag(word, attributes, inside):
        return f"<{DSML}{word}{attributes}>{inside}</{DSML}{word}>\n"

    def invoke(arguments):
        parameters = (
            tag("parameter", f' name="{key}" string="{kind}"', text) for key, kind, text in arguments
        )
        return tag("invoke", f' name="{name}"', "\n" + "".join(parameters))

    return tag("tool_calls", "", "\n" + "".join(map(invoke, calls))).strip()


def section(marks, calls, gap=""):
    """In Kimi's or DeepSeek's marks. A call is what stands before and after the middle one."""
    opening, begin, middle, end, closing = marks
    return opening + gap.join(begin + before + middle + after + end for before, after in calls) + closing


def _template(hint):
    """It shows all that it is given. `hint` is what the family's own templates are known by."""
    return (
        f"{{# {hint} #}}{{{{ tools | tojson if tools }}}}"
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}:{{ m.thinking }}{{ m.content }}"
        "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}"
        "{% endfor %}<|im_start|>"
    )


def _marked(*marks, hint=""):
    return _template(" ".join([*marks, hint])), dict.fromkeys(marks, CONTROL)


FAMILIES = {
    "hermes": (_template("<tool_call>"), TOOL_CALL | THINK),
    "xml": (_template("<tool_call><function=<parameter="), TOOL_CALL | THINK),
    "granite": (_template("<|tool_call|> <|start_of_role|>"), {"<|tool_call|>": CONTROL}),
    "mistral-list": _marked("[TOOL_CALLS]"),
    "mistral": _marked("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    "llama": (_template('ipython "parameters": '), {"<|python_tag|>": CONTROL}),
    "harmony": (_template("reasoning_effort"), dict.fromkeys(HARMONY_MARKS, CONTROL)),
    "glm": (_template("<tool_call><arg_key>"), TOOL_CALL | GLM | THINK),
    "minimax": (_template("<minimax:tool_call>"), MINIMAX | THINK),
    "gemma": (_template("<|tool_call> <|channel>thought"), GEMMA),
    "kimi": _marked(*KIMI),
    "deepseek": _marked(*DEEPSEEK),
    "deepseek-fenced": _marked(*DEEPSEEK, hint="```json"),
    "dsml": _marked(DSML, hint="tool_calls>"),
    "plain": (CHATML, {}),
}


def family(name, folder=None):
    template, marked = FAMILIES[name]
    return Scripted(folder, marked=marked, template=template)


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("write", ["text"], text={"type": "string"}),
    tool(
        "open_gate",
        ["gate", "side"],
        gate={"type": "integer", "minimum": 1, "maximum": 9},
        side={"enum": ["left", "right"]},
    ),
]
