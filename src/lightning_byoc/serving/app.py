"""The three routes of SageMaker's inference contract."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lightning_byoc.inference.prediction.predictor import RequestError
from lightning_byoc.runtime import device
from lightning_byoc.serving.model_queue import ModelQueue

_LINGER_SECONDS = 2


def make_app(answer: Callable[[bytes, str, str], tuple[bytes, str]], limit_mb: int) -> FastAPI:
    """`answer` gets a body, its type and the accepted ones. A limit of 0 is none, as in a batch transform."""
    app = FastAPI(openapi_url=None)
    queue = ModelQueue()

    @app.api_route("/ping", methods=["GET", "POST"])
    async def ping() -> Response:
        return Response(status_code=200 if device.is_working() else 503)

    @app.get("/execution-parameters")
    async def execution_parameters() -> dict[str, int | str]:
        return {"MaxConcurrentTransforms": 1, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": limit_mb}

    async def invocations(request: Request) -> Response:
        pieces = await _body(request, limit_mb, queue)
        return await queue.run(request, lambda: respond(request.headers, b"".join(pieces)))

    def respond(headers: Headers, body: bytes) -> Response:
        content, answer_type = answer(body, headers.get("content-type", ""), headers.get("accept", ""))
        return Response(content, media_type=answer_type)

    # A plain route is quicker, and FastAPI has no parameter to work out here.
    app.add_route("/invocations", invocations, ["POST"])

    @app.exception_handler(RequestError)
    async def refuse(_: Request, refusal: RequestError) -> Response:
        kind = _EarlyResponse if refusal.status == 413 else JSONResponse
        headers = {"Retry-After": "1"} if refusal.status == 503 else None
        return kind({"error": refusal.cause}, refusal.status, headers)

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return await refuse(_, RequestError(500, f"{type(error).__name__}: {error}"))

    return app


class _EarlyResponse(JSONResponse):
    """Closing on a client that is still sending would reset its connection before it read the answer."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def discard_the_rest() -> None:
            while (await receive()).get("more_body"):
                pass

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard_the_rest(), _LINGER_SECONDS)
        await send({"type": "http.response.body"})


async def _body(request: Request, limit_mb: int, queue: ModelQueue) -> list[bytes]:
    """In pieces, because a request that is dropped should cost no copy."""
    limit, pieces, size = limit_mb * 2**20 or math.inf, [], 0
    too_large = RequestError(413, f"the body is over the limit of {limit_mb} MB.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for piece in request.stream():
            pieces.append(piece)
            queue.note_reading()
            if (size := size + len(piece)) > limit:
                raise too_large
    except ClientDisconnect:
        raise RequestError(400, "the body is cut short.") from None
    return pieces
