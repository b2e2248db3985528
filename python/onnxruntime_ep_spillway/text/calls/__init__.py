"""How each family of models writes a tool call.

A new syntax is one file here, and an entry in `_SYNTAXES`.
"""

from ..tokenizer import Tokenizer
from .deepseek import DeepSeek
from .dsml import Dsml
from .gemma import Gemma
from .glm import Glm
from .granite import Granite
from .harmony import Harmony
from .hermes import Hermes
from .kimi import Kimi
from .llama import Llama
from .minimax import MiniMax
from .mistral import Mistral
from .qwen_xml import QwenXml
from .syntax import Syntax

_SYNTAXES: tuple[type[Syntax], ...] = (
    *(Dsml, Glm, MiniMax, Gemma, Kimi),
    *(QwenXml, Mistral, Granite, Llama, Hermes),
)


def find_syntax(tokenizer: Tokenizer, template: str) -> Syntax | None:
    """The one in which the template describes tools, if it does and that one is known."""
    if tokenizer.special.harmony:
        return Harmony(template)
    # The models that were distilled from DeepSeek-R1 have its template, but not its tokens.
    if DeepSeek.is_in(template) and tokenizer.find(DeepSeek.closing) is not None:
        return DeepSeek(template)
    found = next((syntax(template) for syntax in _SYNTAXES if syntax.is_in(template)), None)
    return found if found and found.shows_tools else None
