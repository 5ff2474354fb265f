"""What an engine takes from clients, read from its source with no server running."""

import ast
import re
from collections import defaultdict

_ROUTE = re.compile(
    r'@\w*(?:router|app)\.(?:get|post|put|delete|websocket|api_route)\(\s*"([^"]+)"'
)
_REQUEST = re.compile(r"(Request\w*|Mixin|ReqInput|SamplingParams|SessionUpdate)$")
_PUB = r"(?:pub(?:\([^)]*\))? )?"
_RUST_TYPE = re.compile(
    rf"^{_PUB}(?:struct|enum|type) (\w+)(?:[^{{;]*;|[^;\n]*\}}$|.*?^\}})", re.M | re.S
)
_RUST_READ = re.compile(  # A type that serde reads, by a derive or by hand.
    rf"(?:derive\([^)]*\bDeserialize\b.*?^{_PUB}(?:struct|enum)|Deserialize<'de> for|^{_PUB}type) "
    r"(\w+)",
    re.M | re.S,
)
_RUST_FIELD = re.compile(rf"((?:#\[[^\]]*\]\s*)*){_PUB}(?:r#)?\b([a-z]\w*): (\w*)")


def _reached(types, roots):
    """The fields of the types that match `roots`, and of every type that those hold.

    The latter begin with `nested.`, so that a part's `url` does not excuse a request's. `types` has
    each definition's name, its fields, the types that it extends, and the words of its fields.
    """
    fields, bases, uses = defaultdict(set), defaultdict(set), defaultdict(set)
    for name, own, extended, words in types:
        fields[name].update(field for field in own if not field.startswith("_"))
        bases[name].update(extended)
        uses[name].update(extended, words)

    def follow(links):
        names = list(filter(roots.search, fields))
        for name in names:
            names += (links[name] & fields.keys()).difference(names)
        return set(names)

    requests = follow(bases)
    return {
        field if name in requests else f"nested.{field}"
        for name in follow(uses)
        for field in fields[name]
    }


def _python_types(file):
    def words(*nodes):
        return re.findall(r"\w+", " ".join(map(ast.unparse, nodes)))

    for node in ast.walk(tree := ast.parse(file.read_text())):
        if isinstance(node, ast.ClassDef):
            own = [each for each in node.body if isinstance(each, ast.AnnAssign)]
            uses = words(*(each.annotation for each in own))
            yield node.name, [each.target.id for each in own], words(*node.bases), uses
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value and node in tree.body:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield ast.unparse(target), [], [], words(node.value)  # It may be an alias of a union.


def _rust_types(file):
    text = re.sub(r"^\s*//.*", "", file.read_text(), flags=re.M)
    read = set(_RUST_READ.findall(text))
    for found in (each for each in _RUST_TYPE.finditer(text) if each[1] in read):
        names, flattened = [], []
        for attributes, name, kind in _RUST_FIELD.findall(found[0]):
            if re.search(r"\bflatten\b", attributes):
                flattened.append(kind)
            elif not re.search(r"\bskip(_deserializing)?\b", attributes):
                names += re.findall(r'\brename = "(\w+)"', attributes) or [name]
                names += re.findall(r'\balias = "(\w+)"', attributes)
        yield found[1], names, flattened, re.findall(r"\w+", found[0])


def fields_in(files, roots=_REQUEST):
    return _reached((each for file in files for each in _python_types(file)), roots)


def routes_in(files):
    return {path for file in files for path in _ROUTE.findall(file.read_text())}


def vllm_fields(package):
    others = ("sampling_params.py", "entrypoints/generate/generative_scoring/serving.py")
    files = [*package.glob("entrypoints/**/protocol.py"), *map(package.joinpath, others)]
    return fields_in([*files, *package.glob("multimodal/tensor_transport.py")])


def vllm_rust_fields(source):
    routes = source / "rust/src/server/src/routes"
    files = (file for file in routes.rglob("*.rs") if "tests" not in str(file.relative_to(routes)))
    return _reached((each for file in files for each in _rust_types(file)), _REQUEST)


def sglang_fields(package):
    apis = fields_in(package / f"entrypoints/{api}/protocol.py" for api in ("openai", "anthropic"))
    return apis | fields_in([package / "managers/io_struct.py"], re.compile("^GenerateReqInput$"))
