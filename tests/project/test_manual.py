"""The manual's links lead somewhere, and the guides' examples that need no GPU run as printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("guide", "printed"),
    [("choosing-a-model", "Estimated speed"), ("onnx-runtime", "(1, 3, 384)"), ("why-is-it-slow", "decode")],
)
def test_the_examples_of_a_guide(guide, printed, tmp_path):
    text = (ROOT / "docs" / "guides" / f"{guide}.md").read_text()
    commands = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = ""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        output += subprocess.check_output(
            [*commands[language], code], stdin=subprocess.DEVNULL, cwd=tmp_path, env=environment, text=True
        )
    assert printed in output
