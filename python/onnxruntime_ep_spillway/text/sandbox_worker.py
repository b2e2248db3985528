"""The program that renders chat templates for sandbox.py: a line of JSON in, a line of JSON out.

It runs as a script, and so imports nothing of the package. Templates see what transformers gives them.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """{% generation %} marks a reply for training. Its body is rendered as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Any) -> Any:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], longest: int) -> str:
    pieces, length = [], 0
    for piece in _compile(source).generate(variables):
        length += len(piece)
        if length > longest:
            raise TemplateError(f"its output is over the limit of {longest:,} characters")
        pieces.append(piece)
    return "".join(pieces)


def _limit_memory(more: int) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or in_use + more < soft:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + more, hard))


def main(memory: int, longest: int) -> None:
    _limit_memory(memory)
    # The timer's signal ends the process, even inside one long operation. It may be inherited as off.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        try:
            request = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, request["seconds"])
            answer = json.dumps({"text": _render(request["source"], request["variables"], longest)})
        except MemoryError:
            answer = json.dumps({"error": f"it needs more than the limit of {memory >> 20} MiB of memory"})
        except RecursionError:
            answer = json.dumps({"error": "it nests or calls itself too deeply"})
        except Exception as error:
            answer = json.dumps({"error": str(error)[:1000] or type(error).__name__})
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(answer, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
