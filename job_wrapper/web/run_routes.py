"""The routes of a run's page, and of what can be downloaded from it."""

import os
from collections.abc import Iterator
from typing import IO
from urllib.parse import quote, unquote_to_bytes

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from job_wrapper.record.files import CHUNK_BYTES
from job_wrapper.record.log import LogReader
from job_wrapper.record.text import printable
from job_wrapper.web.api import Line, Search, as_page
from job_wrapper.web.pages import Pages
from job_wrapper.web.records import known_run, open_file, whole_run
from job_wrapper.web.run_page import Asked, run_page


def run_routes(pages: Pages) -> APIRouter:
    routes, source = APIRouter(), pages.source

    @routes.get("/runs/{run_id}")
    def run(
        run_id: str,
        against: str = "",
        search: Search = "",
        line: Line = None,
        at: Line = None,
        file: Search = "",
    ) -> Response:
        asked = Asked(against.strip(), search, line, at, file)
        return as_page(pages, run_page(pages, run_id, asked))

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

    return routes


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
