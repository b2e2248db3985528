"""`spillway run`."""

from typing import Annotated

from typer import Option

from .model_flags import ModelFlags, Source
from .notes import report
from .pipes import piped_text, typed_lines


def run(
    source: Source,
    prompt: Annotated[
        str | None, Option(help="Answer this, after any piped text, and exit. Without it, chat.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Sample among this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample within this much probability.")] = None,
    min_p: Annotated[
        float | None, Option(min=0, max=1, help="Drop tokens under this share of the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, discourages tokens that came before.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    *,
    flags: ModelFlags,
) -> None:
    """Answer a prompt, or chat. Text goes to stdout, speed and hit rate to stderr.

    Sampling follows the model's own settings, unless a flag says otherwise.
    """
    model = flags.open(source)

    def reply(asked: str | list[dict[str, str]]) -> str:
        text = ""
        for piece in model.generate(
            asked,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        ):
            print(piece, end="", flush=True)
            text += piece
        print(flush=True)
        report(model)
        return text

    if prompt is not None:
        reply("\n\n".join(filter(None, [piped_text(), prompt])))
        return
    messages = []
    for line in typed_lines():
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": reply(messages)})
