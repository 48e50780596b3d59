"""Serve the dashboard's static files."""

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from stream.web.static_files import STATIC_DIRECTORY, get_plotly_path

router = APIRouter(include_in_schema=False)

_PLOTLY_NAME = "plotly.min.js"
_MEDIA_TYPE_BY_SUFFIX = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".html": "text/html",
}
# An allowlist, which rules out path traversal.
_PATH_BY_NAME = {
    path.relative_to(STATIC_DIRECTORY).as_posix(): path
    for path in STATIC_DIRECTORY.rglob("*")
    if path.suffix in _MEDIA_TYPE_BY_SUFFIX
} | {_PLOTLY_NAME: get_plotly_path()}


@router.get("/")
async def get_index_page() -> FileResponse:
    return await get_static_file("index.html")


@router.get("/static/{name:path}")
async def get_static_file(name: str) -> FileResponse:
    if (path := _PATH_BY_NAME.get(name)) is None:
        raise HTTPException(404)
    # The dashboard's files are small and must all come from one release, so they are always revalidated.
    cache_control = "private, max-age=86400" if name == _PLOTLY_NAME else "no-cache"
    return FileResponse(
        path, media_type=_MEDIA_TYPE_BY_SUFFIX[path.suffix], headers={"Cache-Control": cache_control}
    )
