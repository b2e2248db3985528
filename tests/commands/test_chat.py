"""The chat of `spillway run`, in a real terminal."""

import json
import re
import resource
import time

import pytest

from support.scripted import CHATML, CONTROL, USER_DEFINED, Scripted, assistant, user
from support.terminal import ALT_ENTER, CTRL_C, CTRL_D, ENTER, UP, Terminal, pasted

FLAGS = ["--device", "cpu", "--cpu-threads", 1, "--temperature", 0]
THINKING = dict.fromkeys(("<think>", "</think>"), CONTROL)
# Of a turn in ChatML whose answer is "ok", and of the opening of a reply, without the user's text.
TURN_TOKENS, PROMPT_TOKENS = 23, 19


def chat(script, *flags):
    terminal = Terminal("run", script.save(), *FLAGS, *flags, folder=script.folder)
    terminal.folder = script.folder
    return terminal


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """One chat for several tests. It answers "ok", and its template refuses the word "boom"."""
    refusal = "{% if messages[-1].content == 'boom' %}{{ raise_exception('no booms') }}{% endif %}"
    script = Scripted(tmp_path_factory.mktemp("chat"), "\nok", template=refusal + CHATML)
    with chat(script, "--context", 400) as terminal:
        terminal.wait_for_prompt()
        yield terminal


@pytest.fixture
def terminal(running):
    assert "cleared" in running.send("/clear")
    return running


def saved(terminal):
    path = terminal.folder / f"{time.monotonic_ns()}.json"
    assert "Saved" in terminal.send(f"/save {path.name}")
    return json.loads(path.read_bytes())["messages"]


def questions(terminal):
    return [message["content"] for message in saved(terminal) if message["role"] == "user"]


def prompt_length(screen):
    return sum(
        int(count or 0) for count in re.search(r"prompt: (\d+) \S+ at [\d.]+/s(?:, (\d+))?", screen).groups()
    )


def test_each_turn_sees_those_before_it(terminal):
    assert re.search(r"> one\nok\ncpu \| prompt", terminal.send("one"))
    assert prompt_length(terminal.send("two")) == TURN_TOKENS + PROMPT_TOKENS + 6
    assert saved(terminal) == [user("one"), assistant("ok"), user("two"), assistant("ok")]
    terminal.send("/clear")
    assert prompt_length(terminal.send("two")) == PROMPT_TOKENS + 3


def test_several_lines_are_one_message(terminal):
    terminal.send(f"a{ALT_ENTER}  b\\{ENTER}Überlauf")
    terminal.send(pasted("/bye\n\tc\n\n") + "d")
    terminal.send("/usr/bin is what?")
    terminal.send(" /bye")
    terminal.send(UP + "!")
    assert questions(terminal) == [
        "a\n  b\nÜberlauf",
        "/bye\n\tc\n\nd",
        "/usr/bin is what?",
        " /bye",
        " /bye!",
    ]


def test_ctrl_c_at_the_prompt_discards_only_what_is_typed(terminal):
    terminal.send("one")
    terminal.press("never mind" + CTRL_C)
    terminal.wait_for(r"never mind\n>\Z")
    terminal.press(CTRL_C)
    terminal.wait_for(r"Ctrl-D or /bye ends the chat.\n>\Z")
    assert questions(terminal) == ["one"]


def test_help_lists_the_commands_and_tab_completes_them(terminal):
    screen = terminal.send("/HELP")
    assert all(f"/{name}" in screen for name in ("help", "clear", "regen", "read", "save", "load", "bye"))
    terminal.press("/cl\t")
    terminal.wait_for(r"> /clear\Z")
    assert "cleared" in terminal.send("")


def test_read_puts_a_file_before_the_next_message(terminal):
    (terminal.folder / "my [b]notes.TXT").write_text("the\ndam\n", encoding="utf-8-sig", newline="\r\n")
    assert "my [b]notes.TXT will go" in terminal.send("/read my [b]notes.TXT")
    terminal.send("/read 'my [b]notes.TXT' ")
    terminal.send("Summarize")
    terminal.send("Thanks")
    assert questions(terminal) == ["the\ndam\n\nthe\ndam\n\nSummarize", "Thanks"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("/nothing", "/nothing is no command"),
        ("/clear all", "takes nothing"),
        ("/read", "needs the name of a file"),
        ("/read absent", "absent: No such file"),
        ("/read .", "Is a directory"),
        ("/read binary", "can't decode"),
        ("/read long", "does not fit the context of 400"),
        ("/load absent", "absent: No such file"),
        ("/load long", "is not a saved conversation"),
        ("/load later", "version 2 of the format"),
        ("/load uneven", "must alternate"),
        ("/save absent/chat.json", "No such file"),
        ("/save .", "not a regular file"),
        ("boom", "no booms"),
        (pasted("long " * 90), "no room for a reply in the context of 400"),
    ],
    ids=lambda text: text[:20],
)
def test_an_error_keeps_the_chat_and_the_conversation(terminal, typed, cause):
    header = {"format": "spillway-conversation", "version": 1}
    (terminal.folder / "binary").write_bytes(b"\xff\xd8")
    (terminal.folder / "long").write_text("long " * 90)
    (terminal.folder / "later").write_text(json.dumps(header | {"version": 2}))
    (terminal.folder / "uneven").write_text(json.dumps(header | {"messages": [user("a"), user("b")]}))
    terminal.send("one")
    assert re.search(f"\nspillway: .*{cause}", terminal.send(typed))
    assert prompt_length(terminal.send("two")) == TURN_TOKENS + PROMPT_TOKENS + 6


def test_a_full_context_drops_the_oldest_turns_but_saves_them(terminal):
    asked = [letter * 70 for letter in "abcd"] + ["e" * 170]
    screens = [terminal.send(question) for question in asked]
    notes = [re.findall(r"The context of 400 tokens is full: (.*)", screen) for screen in screens]
    assert notes == [[], [], [], ["dropped the oldest turn."], ["dropped the oldest 2 turns."]]
    assert re.search(r"e\nThe context [^\n]*\nok\ncpu", screens[-1])  # no bar, nor a line where it would be
    assert prompt_length(screens[-1]) == TURN_TOKENS + 70 + PROMPT_TOKENS + 170
    assert questions(terminal) == asked


def test_a_saved_conversation_continues_after_load(terminal):
    terminal.send("one")
    terminal.send("/save my chat.json")
    path = terminal.folder / "my chat.json"
    content = json.loads(path.read_bytes())
    assert (content["format"], content["version"]) == ("spillway-conversation", 1)
    content["messages"].insert(0, {"role": "system", "content": "Be brief."})
    path.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    terminal.send("forgotten")
    assert re.search(r"Loaded 1 turn .*\n> one\nok", terminal.send("/load my chat.json"))
    assert prompt_length(terminal.send("two")) == 19 + TURN_TOKENS + PROMPT_TOKENS + 6
    assert "Saved 2 turns" in terminal.send("/save my chat.json")
    assert json.loads(path.read_bytes())["messages"] == [*content["messages"], user("two"), assistant("ok")]


@pytest.mark.parametrize("content", ["my thesis", '{"messages": []}'])
def test_save_leaves_another_kind_of_file_alone(terminal, content):
    (terminal.folder / "precious").write_text(content)
    terminal.send("one")
    assert "not saved: precious: is not a saved conversation" in terminal.send("/save precious")
    assert (terminal.folder / "precious").read_text() == content


def test_save_asks_before_it_replaces_another_conversation(terminal):
    path, link = terminal.folder / "other.json", terminal.folder / "link.json"
    for keys in ("old", "/save other.json", "/clear", "new"):
        terminal.send(keys)
    path.chmod(0o600)
    link.symlink_to(path)
    for answer, kept in (("", "old"), ("y", "new")):
        terminal.start("/save link.json")
        terminal.wait_for(r"Replace it\? \[y/N\]")
        terminal.press(answer + ENTER)
        terminal.wait_for_prompt()
        assert json.loads(path.read_bytes())["messages"][0] == user(kept)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


def test_a_save_that_fails_leaves_the_earlier_one(terminal):
    for keys in ("one", "/save full.json", "two"):
        terminal.send(keys)
    before = (terminal.folder / "full.json").read_bytes()
    limits = resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE, (len(before), limits[1]))
    screen = terminal.send("/save full.json")
    resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE, limits)
    assert "full.json: File too large" in screen
    assert (terminal.folder / "full.json").read_bytes() == before
    assert not list(terminal.folder.glob("*.partial"))


def test_regen_replaces_the_last_reply_even_with_a_seed(tmp_path):
    script = Scripted(tmp_path)
    script.head[ord("a") : ord("z") + 1] = 2  # any letter, after anything
    with chat(script, "--temperature", 1, "--seed", 1, "--max-tokens", 12) as terminal:
        terminal.wait_for_prompt()
        assert "there is no reply yet" in terminal.send("/regen")
        first, second = (re.search(r"\n([a-z]{12})\n", terminal.send(keys))[1] for keys in ("one", "/regen"))
        assert first != second
        assert saved(terminal) == [user("one"), assistant(second)]
        terminal.press(CTRL_D)
        assert terminal.wait_for_exit() == 0


def test_ctrl_c_stops_a_reply_or_a_long_prompt_and_keeps_the_conversation(tmp_path):
    script = Scripted(tmp_path, keys={"llama.context_length": 2**17})
    script.head[ord("a")] = 2  # for ever
    (tmp_path / "long").write_text("the dam " * 11_000)
    with chat(script, "--context", 2**17) as terminal:
        terminal.wait_for_prompt()
        terminal.start("one")
        terminal.wait_for("aaaa")
        terminal.press(CTRL_C)
        assert "Stopped." in terminal.wait_for_prompt()
        kept = saved(terminal)
        assert kept[0] == user("one") and re.fullmatch("a{4,}", kept[1]["content"])

        terminal.send("/read long")
        for keys in ("two", "/regen"):
            terminal.start(keys)
            terminal.wait_for(r"Reading the prompt \S+ +[1-9]\d{3,}/\d{5} tokens")
            started = time.monotonic()
            terminal.press(CTRL_C)
            screen = terminal.wait_for_prompt()
            assert time.monotonic() - started < 5
            assert "/regen sends the message again" in screen and "Reading" not in screen
            assert not terminal.screen.cursor.hidden
        assert saved(terminal) == kept

        terminal.start("three")
        terminal.wait_for("aaaa")
        terminal.press(CTRL_C)
        terminal.wait_for_prompt()
        assert questions(terminal) == ["one", "three"]
        terminal.start("/bye")
        assert terminal.wait_for_exit() == 0


def test_reasoning_is_dimmed_and_output_cannot_drive_the_terminal(tmp_path):
    codes = "\x1b]0;title\x07\x1b[2J\x9b31m\b[bold]x[/red]:smile:"
    marked = THINKING | dict.fromkeys(("hmm\x1b[0m", codes), USER_DEFINED)
    script = Scripted(tmp_path, ["\n", "<think>", "hmm\x1b[0m", "</think>", codes], marked)
    shown = "hmm\\x1b[0m\n\n" + r"\x1b]0;title\x07\x1b[2J\x9b31m\x08[bold]x[/red]:smile:"
    with chat(script) as terminal:
        terminal.wait_for_prompt()
        assert f"> one\n{shown}\n" in terminal.send("one")
        assert terminal.dimmed() == r"hmm\x1b[0m"
        assert saved(terminal)[1] == assistant(codes, reasoning_content="hmm\x1b[0m")
        assert shown.split()[-1] in terminal.send(f"/load {next(tmp_path.glob('*.json')).name}")
        assert terminal.screen.title == ""
    with chat(script, "--prompt", "one") as terminal:
        assert terminal.wait_for_exit() == 0
        assert terminal.text.startswith(shown) and terminal.screen.title == ""


def test_without_a_template_a_prompt_is_continued_and_a_chat_is_refused(tmp_path):
    script = Scripted(tmp_path, "abc", template="")
    with chat(script, "--prompt", "a") as terminal:
        assert terminal.wait_for_exit() == 0
        assert terminal.text.startswith("bc\n")
    with chat(script) as terminal:
        assert terminal.wait_for_exit() == 1
        assert "no chat template" in terminal.text
