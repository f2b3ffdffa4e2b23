"""The application: the routes of the pages and downloads, and how a refusal is told."""

import os
from collections.abc import Iterator
from http import HTTPStatus
from typing import IO, Annotated
from urllib.parse import quote, unquote_to_bytes

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, StreamingResponse
from starlette.exceptions import HTTPException

from job_wrapper import __version__
from job_wrapper.errors import Refusal
from job_wrapper.record.files import CHUNK_BYTES
from job_wrapper.record.log import LogReader
from job_wrapper.record.text import printable
from job_wrapper.web.actions import Actions
from job_wrapper.web.api import Refused, acting_routes, as_json, reading_routes
from job_wrapper.web.compare_page import CompareQuery, compare_page
from job_wrapper.web.monitoring import monitoring_routes
from job_wrapper.web.overview_page import OverviewQuery, overview_page
from job_wrapper.web.pages import STATIC, TEMPLATES, Pages, View
from job_wrapper.web.records import Problem, known_run, open_file, whole_run
from job_wrapper.web.run_page import RunQuery, run_page
from job_wrapper.web.source import DataSource
from job_wrapper.web.test_page import Detail, TestQuery, page_of_test


def build_app(source: DataSource, actions: Actions | None, token: str | None) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from another host.
    app = FastAPI(title="job-wrapper", version=__version__, docs_url=None, redoc_url=None)
    pages = Pages(source, actions)
    pages.releases.prepare()
    source.on_change.append(pages.releases.prepare)
    app.include_router(reading_routes(source, pages.releases))
    app.include_router(acting_routes(actions, token))
    app.include_router(monitoring_routes(source, pages.releases))
    app.include_router(_page_routes(pages), include_in_schema=False)

    def refuse(request: Request, error: Exception) -> Response:
        status, message = _explained(error)
        if request.url.path.startswith("/api/"):
            response = as_json(Refused(message), status)
        else:
            title = HTTPStatus(status).phrase
            view = pages.view(title, "problem.html", heading=title, message=message)
            response = _as_page(pages, view, status)
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})  # a 405 must say what is allowed
        if status == HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    for kind in (Problem, Refusal, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, refuse)
    return app


def _page_routes(pages: Pages) -> APIRouter:
    routes, source = APIRouter(), pages.source

    @routes.get("/")
    def overview(asked: Annotated[OverviewQuery, Query()]) -> Response:
        return _as_page(pages, overview_page(pages, asked))

    @routes.get("/test")
    def test(asked: Annotated[TestQuery, Query()]) -> Response:
        release = pages.releases.release(asked.branch, asked.ref, pages.patience, only=asked.name)
        return _as_page(pages, page_of_test(pages, asked, release, Detail(asked.last)))

    @routes.get("/compare")
    def compare(asked: Annotated[CompareQuery, Query()]) -> Response:
        return _as_page(pages, compare_page(pages, asked))

    @routes.get("/runs/{run_id}")
    def run(run_id: str, asked: Annotated[RunQuery, Query()]) -> Response:
        return _as_page(pages, run_page(pages, run_id, asked))

    @routes.get("/runs/{run_id}/log.txt")
    def log(run_id: str) -> Response:
        folder = source.folder_of(whole_run(source, run_id))
        return StreamingResponse(LogReader(folder).read(), media_type="text/plain")

    @routes.get("/runs/{run_id}/files/{name:path}")
    def download(run_id: str, name: str, request: Request) -> Response:
        # The router would have replaced the bytes of a name that is not UTF-8.
        name = os.fsdecode(unquote_to_bytes(request.scope["raw_path"])).partition("/files/")[2]
        file = open_file(source, known_run(source.index, run_id), name)
        size, saved_as = os.fstat(file.fileno()).st_size, name.rpartition("/")[2]
        # An artifact may be a page with scripts, which must never run as one of ours.
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(printable(saved_as))}",
            "Content-Security-Policy": "default-src 'none'; sandbox",
            "Content-Length": str(size),
        }
        return StreamingResponse(_chunks(file), 200, headers, "application/octet-stream")

    # The StaticFiles of FastAPI 0.115 answers 500 to a name that no file can have.
    @routes.api_route("/static/{name}", methods=["GET", "HEAD"])
    def static(name: str) -> Response:
        if name not in os.listdir(STATIC):
            raise HTTPException(404)
        return FileResponse(STATIC / name)

    return routes


def _as_page(pages: Pages, view: View, status: int = 200) -> Response:
    return HTMLResponse(TEMPLATES.get_template("page.html").render(pages=pages, view=view), status)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, Problem):
        return error.status, str(error)
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 422, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    return 503, str(error)
