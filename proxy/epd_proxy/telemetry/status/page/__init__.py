"""The page itself. It is sent as one document, so that it needs no other route."""

from functools import cache
from importlib.resources import files

HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; frame-ancestors 'none'",
}
_PARTS = {
    b"/* styles */": ("uplot/uPlot.min.css", "page.css"),
    b"/* scripts */": ("uplot/uPlot.iife.min.js", "text.js", "charts.js", "requests.js", "page.js"),
}


@cache
def document() -> bytes:
    folder = files(__package__)
    text = folder.joinpath("index.html").read_bytes()
    for placeholder, names in _PARTS.items():
        text = text.replace(
            placeholder, b"\n".join(folder.joinpath(name).read_bytes() for name in names)
        )
    return text
