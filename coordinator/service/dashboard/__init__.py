"""The dashboard. None of its routes is a public interface.

/dashboard is an empty frame that anyone may load. Its script sends the operator's token with each
request for a page, which is rendered here as a fragment of HTML. There is no cookie, so another
site cannot act through the operator's browser.
"""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Depends, Response
from fastapi.responses import RedirectResponse

from coordinator.service.auth import anyone
from coordinator.service.dashboard import actions, history, job, pages, queue
from coordinator.service.dashboard.rendering import HEADERS

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

router = APIRouter(include_in_schema=False)
for part in (pages, queue, job, history, actions):
    router.include_router(part.router)


@router.get("/", dependencies=[Depends(anyone)])
async def front_page() -> Response:
    return RedirectResponse("dashboard")


@router.get("/dashboard/", dependencies=[Depends(anyone)])
async def with_slash() -> Response:
    return RedirectResponse("../dashboard")


@router.get("/dashboard", dependencies=[Depends(anyone)])
def frame() -> Response:
    return _file("index.html")


@router.get("/dashboard/static/{name}", dependencies=[Depends(anyone)])
def asset(
    name: Literal["app.js", "patch.js", "dress.js", "colours.js", "style.css", "icon.svg"],
) -> Response:
    return _file(name)


def _file(name: str) -> Response:
    content = files(__name__).joinpath("static", name).read_bytes()
    return Response(content, media_type=_TYPES[name.rpartition(".")[2]], headers=HEADERS)
