"""Reads YAML in any common encoding, and finds the line of a key for error messages."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

import yaml

from epd_proxy.config.keys import BLANK_KEY
from epd_proxy.errors import ConfigError

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_KEY_SETTINGS = ("admin_key", "read_key", "api_key")  # Write `null` to have no key.


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, so that a key like 0123 stays itself."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own extension point)
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class YamlFile:
    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        text = decode(content)
        try:
            self._root = yaml.compose(text, _Loader)
            self._check_keys(self._root)
            self.value: Any = yaml.load(text, _Loader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            hint = _syntax_hint("".join(text.splitlines()[line : line + 1]))
            raise ConfigError(f"{name}, line {line + 1}: {error.problem}{hint}") from None
        except ConfigError:
            raise
        except (ValueError, KeyError):
            raise ConfigError(
                f"{name}: a value does not fit its !!tag; leave the tag out"
            ) from None
        except (yaml.YAMLError, RecursionError):
            raise ConfigError(f"{name}: not a YAML text file; save it as UTF-8") from None

    def locate(self, path: Sequence[str | int]) -> str:
        """The file's name, and the line of the deepest part of `path` that is in the file."""
        node, line = self._root, None
        for step in path:
            if isinstance(node, yaml.MappingNode):
                found = [(key, value) for key, value in node.value if key.value == step]
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                found = [(item, item) for item in node.value[step : step + 1]]
            else:
                found = []
            if not found:
                break
            line, node = found[0][0].start_mark.line + 1, found[0][1]
        return self.name if line is None else f"{self.name}, line {line}"

    def _check_keys(self, node: yaml.Node | None) -> None:
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._check_keys(item)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                where = f"{self.name}, line {key.start_mark.line + 1}"
                if key.value in _KEY_SETTINGS and value.value == "":
                    raise ConfigError(f"{where}: {key.value}: {BLANK_KEY}")
                if str(key.value) in seen:
                    raise ConfigError(f"{where}: {key.value} is given twice; keep one")
                seen.add(str(key.value))
                self._check_keys(value)


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")  # Notepad's "ANSI"


def _syntax_hint(line: str) -> str:
    if "\t" in line:
        return "; use spaces, not tabs"
    if re.search(r"[\[{].*(\$\{|://\[)", line):
        return "; inside brackets or braces, put ${NAME} and IPv6 URLs in quotes"
    return "; check the indentation, brackets and quotes there"
