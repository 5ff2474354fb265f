"""What an engine takes from clients, read from its source with no server running."""

import ast
import re

_ROUTE = re.compile(
    r'@\w*(?:router|app)\.(?:get|post|put|delete|websocket|api_route)\(\s*"([^"]+)"'
)
_REQUEST = re.compile(r"(Request\w*|Mixin|ReqInput|SamplingParams|SessionUpdate)$")


def fields_in(files, names=_REQUEST):
    """Of every class that is a request, or a part of many."""
    return {
        field.target.id
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef) and names.search(node.name)
        for field in node.body
        if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_")
    }


def routes_in(files):
    return {path for file in files for path in _ROUTE.findall(file.read_text())}


def vllm_fields(package):
    others = ("sampling_params.py", "entrypoints/generate/generative_scoring/serving.py")
    return fields_in([*package.glob("entrypoints/**/protocol.py"), *map(package.joinpath, others)])


def sglang_fields(package):
    apis = fields_in(package / f"entrypoints/{api}/protocol.py" for api in ("openai", "anthropic"))
    return apis | fields_in([package / "managers/io_struct.py"], re.compile("^GenerateReqInput$"))
