"""Real coding agents make an edit that a scripted model dictates. `nox -s agents` runs this file.

The settings are the manual's. An agent gets none of this process's environment but its PATH.
"""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from support.serving import MESSAGES, RESPONSES, THANKS, scripted_model, serving

AGENTS = os.environ.get("SPILLWAY_TEST_AGENTS")  # the folder of their commands
KEY, BEFORE, AFTER = "secret", "def f():\n    return 1\n", "def f():\n    return 2\n"
CODEX_SETTINGS = """
model = "scripted"
model_provider = "spillway"
model_context_window = 65536
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.spillway]
name = "Spillway"
base_url = "{url}/v1"
env_key = "SPILLWAY_API_KEY"
"""

pytestmark = pytest.mark.skipif(not AGENTS, reason="needs `nox -s agents`")


@pytest.fixture
def project(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "agents run only where there is no network"
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "code.py").write_text(BEFORE)
    return tmp_path / "project"


def serving_calls(folder, *calls):
    return serving(scripted_model(folder, calls, shown=100), "--context", 65536, "--api-key", KEY)


def assert_edits(project, served, route, name, *arguments, **settings):
    done = subprocess.run(
        [Path(AGENTS, name), *arguments],
        cwd=project,
        env={"PATH": os.environ["PATH"], "HOME": str(project.parent)} | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    print(served.log(), done.stderr)
    assert (done.returncode, done.stdout.strip()) == (0, THANKS)
    assert (project / "code.py").read_text() == AFTER
    assert served.log().count(f"{route} 200") >= 2 and f"{route} 400" not in served.log()


def test_codex(project, tmp_path):
    patch = "*** Begin Patch\n*** Update File: code.py\n@@\n-    return 1\n+    return 2\n*** End Patch"
    with serving_calls(tmp_path, ("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND"})) as served:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex" / "config.toml").write_text(CODEX_SETTINGS.format(url=served.url))
        arguments = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Make f return 2."]
        assert_edits(project, served, RESPONSES, "codex", *arguments, SPILLWAY_API_KEY=KEY)


def test_claude_code(project, tmp_path):
    file = {"file_path": str(project / "code.py")}
    edit = file | {"old_string": "    return 1\n", "new_string": "    return 2\n"}
    with serving_calls(tmp_path, ("Read", file), ("Edit", edit)) as served:
        assert_edits(
            *(project, served, MESSAGES, "claude", "--print", "Make f return 2.", "--allowedTools", "Edit"),
            ANTHROPIC_BASE_URL=served.url,
            ANTHROPIC_AUTH_TOKEN=KEY,
            ANTHROPIC_MODEL="scripted",
            CLAUDE_CODE_MAX_CONTEXT_TOKENS="65536",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_TELEMETRY="1",
            DISABLE_AUTOUPDATER="1",
        )
