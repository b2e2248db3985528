"""`spillway serve`."""

from typing import Annotated

from typer import Option

from ..sources.checks import require
from .model_flags import BatchFlags, ModelFlags, Source


def serve(
    source: Source,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but the loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="SPILLWAY_API_KEY", help="Every route but /health needs it.")
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Serve other machines without a key.")] = False,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that a keyless server answers to; repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site that may call a keyless server; repeatable.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, max=4096, help="The most that run or wait at once.")] = 256,
    drain_seconds: Annotated[int, Option(min=0, help="How long replies may go on after SIGTERM.")] = 30,
    *,
    flags: ModelFlags,
    batch: BatchFlags,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from ..server import log
    from ..server.access import Access
    from ..server.listening import listen
    from ..server.running import Server

    if api_key is not None:
        require(api_key and api_key == api_key.strip(), "the API key is empty, or has white space at an end")
        require(not no_api_key, "--no-api-key contradicts --api-key or SPILLWAY_API_KEY")
        require(not (allow_host or allow_origin), "--allow-host and --allow-origin are for a keyless server")
    require(
        "*" not in [*(allow_host or ()), *(allow_origin or ())], "to allow any host or origin, use --api-key"
    )
    access = Access(api_key, (host, *(allow_host or ())), tuple(allow_origin or ()))
    with listen(host, port, may_be_public=bool(api_key) or no_api_key) as listener:
        log.configure()
        Server(flags.open(source, batch), access, max_requests, drain_seconds).run([listener])
