"""Which path leads where."""

import time

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .access import Access
from .apis import chat_completions, completions, messages, models, responses
from .exchange import Endpoint
from .failures import Failure
from .query import Json
from .replies import error_response, json_response, speaks_anthropic
from .service import Service


def build_app(service: Service, access: Access) -> Starlette:
    model, created = service.model, int(time.time())

    def describe(request: Request) -> Json:
        return models.describe(model.name, model.context, created, speaks_anthropic(request))

    async def list_models(request: Request) -> Response:
        return json_response(models.listing(describe(request)))

    async def show_model(request: Request) -> Response:
        return json_response(describe(request))

    async def health(request: Request) -> Response:
        return json_response({"status": "ok"})

    def metrics(request: Request) -> Response:  # on a thread, since it calls into the plugin
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    endpoints = {
        "/v1/chat/completions": Endpoint(service, chat_completions.read),
        "/v1/completions": Endpoint(service, completions.read),
        "/v1/responses": Endpoint(service, responses.read),
        "/v1/messages": Endpoint(service, messages.read),
        "/v1/messages/count_tokens": Endpoint(service, messages.read_for_counting, counts=True),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = (
            f"there is no route {request.method} {request.scope['path']:.80}; the routes are "
            f"POST {', '.join(endpoints)}, and GET /v1/models, /health, /metrics"
        )
        response = error_response(request, Failure(error.status_code, "unknown_route", message))
        response.headers.update(error.headers or {})
        return response

    return Starlette(
        routes=routes, middleware=access.middleware(), exception_handlers={HTTPException: no_route}
    )
