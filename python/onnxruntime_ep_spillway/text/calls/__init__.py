"""How each family of models writes a tool call.

A new syntax is one file here, and an entry in `_SYNTAXES`.
"""

import re

from ..tokenizer import Tokenizer
from .granite import Granite
from .harmony import Harmony
from .hermes import Hermes
from .llama import Llama
from .mistral import Mistral
from .qwen_xml import QwenXml
from .syntax import Syntax

_SYNTAXES: tuple[type[Syntax], ...] = (QwenXml, Mistral, Granite, Llama, Hermes)


def find_syntax(tokenizer: Tokenizer, template: str) -> Syntax | None:
    """The one in which the template describes tools, if it does and that one is known."""
    if tokenizer.special.harmony:
        return Harmony(template)
    if not re.search(r"\btools\b", template):
        return None
    return next((syntax(template) for syntax in _SYNTAXES if syntax.is_in(template)), None)
