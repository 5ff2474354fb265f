"""What an engine takes from clients, read from its source with no server running."""

import ast
import re

_ROUTE = re.compile(r'@\w*(?:router|app)\.(?:get|post|put|delete|websocket|api_route)\(\s*"([^"]+)"')
_REQUEST = re.compile(r"(Request\w*|Mixin|ReqInput|SamplingParams|SessionUpdate)$")


def fields_in(files):
    """Of every class that is a request, or a part of many."""
    return {
        field.target.id
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef) and _REQUEST.search(node.name)
        for field in node.body
        if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_")
    }


def routes_in(files):
    return {path for file in files for path in _ROUTE.findall(file.read_text())}
