"""The flags that say how `spillway run` replies."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import SpillwayError
from ..sources.checks import blaming, require
from ..sources.json_files import read_json

_SWITCHES = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True)
class SamplingFlags:
    """These go to `Model` as they are."""

    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None
    temperature: Annotated[float | None, Option(min=0, help="0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, Option(min=0, help="Sample among this many tokens; 0 for all.")] = None
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample within this much probability.")] = None
    min_p: Annotated[
        float | None, Option(min=0, max=1, help="Drop tokens under this share of the likeliest.")
    ] = None
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, discourages tokens that came before.")
    ] = None
    presence_penalty: Annotated[
        float | None, Option(help="Lowers the score of each token that the reply has used.")
    ] = None
    frequency_penalty: Annotated[
        float | None, Option(help="Lowers a token's score for each time that the reply has used it.")
    ] = None
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None


@dataclass(frozen=True, kw_only=True)
class ReplyFlags:
    think: Annotated[
        str | None,
        Option(metavar="on|off|low|medium|high", help="Whether, or how hard, the model reasons first."),
    ] = None
    schema: Annotated[
        str | None, Option(metavar="FILE|JSON", help="A JSON schema that the answer must follow.")
    ] = None
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the reply before this text; repeatable.")
    ] = None
    sampling: SamplingFlags
    logit_bias: Annotated[
        list[str] | None, Option(metavar="TOKEN=BIAS", help="Add this to a token id's score; repeatable.")
    ] = None

    def settings(self) -> dict[str, Any]:
        """The keyword arguments of `Model.chat` that were given."""
        settings = asdict(self.sampling) | {
            "think": None if self.think is None else _read_think(self.think),
            "schema": None if self.schema is None else _read_schema(self.schema),
            "stop": self.stop or None,
            "logit_bias": dict(map(_read_bias, self.logit_bias or ())) or None,
        }
        return {name: value for name, value in settings.items() if value is not None}


def _read_think(given: str) -> bool | str:
    word = given.lower()
    require(
        word in _SWITCHES or word in _EFFORTS, f"--think is '{given}'; it takes on, off, low, medium or high"
    )
    return _SWITCHES.get(word, word)


def _read_schema(given: str) -> dict[str, Any]:
    with blaming("--schema", ValueError, RecursionError):
        return dict(json.loads(given)) if given.lstrip().startswith("{") else read_json(Path(given))


def _read_bias(entry: str) -> tuple[int, float]:
    token, _, bias = entry.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise SpillwayError(
            f"--logit-bias takes a token id and a number, as in 42=-5, not '{entry}'"
        ) from None
