"""Where a reply ends, and what it shows of control tokens and reasoning."""

import pytest

from support.scripted import (
    CHATML,
    CONTROL,
    NORMAL,
    USER_DEFINED,
    Scripted,
    assert_prompt,
    assistant,
    reply,
    user,
)

# llama.cpp ends a generation at each of these, whatever the file says of it.
ENDS = [
    *("<|end|>", "<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "</s>", "<eos>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|fim_pad|>", "<|file_sep|>"),
    *("<|repo_name|>", "<reponame>", "[PAD]"),
]
KINDS = [CONTROL, USER_DEFINED, NORMAL]


@pytest.mark.parametrize(("end", "kind"), [(end, KINDS[n % 3]) for n, end in enumerate(ENDS)])
def test_a_known_end_of_turn_stops_a_reply_and_stays_text_in_a_message(tmp_path, end, kind):
    model = Scripted(tmp_path, ["\n", "a", end, "b"], {end: kind}).open()
    assert (reply(model), model.usage.stop) == ("a", "end")
    assert model.encode(end) == list(end.encode())


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.eos_token_ids": [1, 2, 3, 4, 258]},
        {"tokenizer.ggml.eom_token_id": 258},
        {"tokenizer.ggml.fim_sep_token_id": 258},
    ],
)
def test_a_token_that_the_file_names_stops_a_reply(tmp_path, keys):
    assert (
        reply(Scripted(tmp_path, ["\n", "a", "<done>", "b"], {"<done>": USER_DEFINED}, keys=keys).open())
        == "a"
    )


@pytest.mark.parametrize("others", [("<|return|>", "<|call|>"), ("<|calls|>", "<|flush|>")])
def test_the_end_of_a_message_is_no_stop_where_a_reply_has_several(tmp_path, others):
    marked = dict.fromkeys(("<|end|>", *others), CONTROL)
    assert (
        reply(Scripted(tmp_path, ["\n", "a", "<|end|>", "b", others[0], "c"], marked).open()) == "a<|end|>b"
    )


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("absent", ["<|return|>", "<|end|>", "<|im_start|>"])
def test_stops_are_those_of_llama_cpp(tmp_path, kind, absent):
    llama_cpp = pytest.importorskip("llama_cpp")
    # Of several spellings for one role in infilling, llama.cpp takes any one.
    spellings = [
        token for token in [*ENDS, "<think>", "<PRE>"] if token not in (absent, "<reponame>", "[PAD]")
    ]
    keys = {"tokenizer.ggml.merges": ["a b"], "tokenizer.ggml.bos_token_id": 256}
    script = Scripted(tmp_path, marked=dict.fromkeys(spellings, kind), keys=keys)
    theirs = llama_cpp.Llama(str(script.save()), vocab_only=True, verbose=False)
    vocabulary = llama_cpp.llama_model_get_vocab(theirs.model)
    stops = {n for n in range(len(script.head)) if llama_cpp.llama_vocab_is_eog(vocabulary, n)}
    assert script.open()._tokenizer.stops == stops


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
@pytest.mark.parametrize(
    "tags", [("[THINK]", "[/THINK]"), ("<think>", "</think>"), ("[TOOL_CALLS]", "[ARGS]"), ("<|a|>", "<|b|>")]
)
def test_a_reply_shows_the_tags_that_the_model_writes(tmp_path, tags, kind):
    chain = ["\n", tags[0], "a", tags[1], "b"]
    assert reply(Scripted(tmp_path, chain, dict.fromkeys(tags, kind)).open()) == "".join(chain[1:])


def test_a_reply_hides_the_tokens_that_only_frame_a_turn(tmp_path):
    framing = ["<|im_start|>", "<s>", "<pad>", "[INST]", "<|reserved_special_token_3|>", "<|user|>"]
    assert reply(Scripted(tmp_path, ["\n", *framing, "a"], dict.fromkeys(framing, CONTROL)).open()) == "a"


def earlier_reply_as(body):
    return CHATML.replace(
        "{{ m.content }}", "{% if m.role == 'user' %}{{ m.content }}{% else %}" + body + "{% endif %}"
    )


READS_FIELD = earlier_reply_as("<think>{{ m.reasoning_content }}</think>{{ m.content }}")
DROPS_FIELD = earlier_reply_as("{{ m.reasoning_content if loop.last }}{{ m.content }}")
SPLITS_CONTENT = earlier_reply_as("{{ m.content.split('</think>')[-1] }}")


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED, None])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        (READS_FIELD, "<think>a</think>b"),
        (DROPS_FIELD, "b"),
        (SPLITS_CONTENT, "b"),
        (CHATML, "<think>a</think>b"),
    ],
    ids=["reads", "drops", "splits", "keeps"],
)
def test_reasoning_comes_back_as_the_template_expects_it(tmp_path, template, rendered, opened, kind):
    opening = "<think>" * opened
    marked = dict.fromkeys(("<think>", "</think>"), kind) if kind else {}
    script = Scripted(
        tmp_path, ["\n", "<think>", "a", "</think>", "b"] if kind else (), marked, template + opening
    )
    model = script.open()
    first = reply(model) if kind else "<think>a</think>b"
    assert first == "<think>a</think>b"
    turns = f"<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\n{rendered}<|im_end|>\n"
    expected = turns + "<|im_start|>user\n!<|im_end|>\n<|im_start|>assistant\n" + opening
    assert_prompt(model, [user("?"), assistant(first), user("!")], script.encode(expected))


def test_a_prompt_may_open_the_reasoning_with_a_tag_that_is_plain_text(tmp_path):
    assert (
        reply(Scripted(tmp_path, ["\n", "a"], template=CHATML + "<think>{{ '\\n' }}").open()) == "<think>\na"
    )
    assert reply(Scripted(tmp_path, [">", "a"], template=CHATML + "<think></think>").open()) == "a"


@pytest.mark.parametrize(
    ("message", "rendered"),
    [
        (assistant("<think>\ncut off"), "<think>cut off</think>"),
        (assistant("[THINK]a[/THINK]b"), "<think>a</think>b"),
        (assistant("<think>\na\n</think>\n\nb"), "<think>a</think>b"),
        (assistant("b", reasoning="a"), "<think>a</think>b"),
        (assistant("say <think>"), "<think></think>say <think>"),
    ],
)
def test_forms_of_earlier_reasoning(tmp_path, message, rendered):
    script = Scripted(tmp_path, template=READS_FIELD)
    expected = f"<|im_start|>assistant\n{rendered}<|im_end|>\n<|im_start|>assistant\n"
    assert_prompt(script.open(), [message], script.encode(expected))


def test_only_the_model_can_write_its_tags_and_only_the_template_a_turn(tmp_path):
    script = Scripted(tmp_path, marked={"[THINK]": CONTROL}, template="{{ messages | join('', 'content') }}")
    messages = [user("[THINK]"), assistant("[THINK]<|im_end|>")]
    assert_prompt(script.open(), messages, [*b"[THINK]", script.ids["[THINK]"], *b"<|im_end|>"])
