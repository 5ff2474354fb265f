"""The names under `config` and `fleet` in the chart's schema. Run it to write them there."""

import json
import re
import typing
from pathlib import Path

from pydantic import BaseModel

from epd_proxy.config.schema import Config, FleetConfig

SCHEMA = Path(__file__).parents[2] / "config/helm/epd-proxy/values.schema.json"


def schema_of(kind):
    """Only names are checked, since the proxy takes any value as text too."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        fields = {name: schema_of(field.annotation) for name, field in kind.model_fields.items()}
        nested = {name: schema for name, schema in fields.items() if schema}
        return {"propertyNames": {"enum": list(fields)}} | (
            {"properties": nested} if nested else {}
        )
    inner = next(filter(None, map(schema_of, typing.get_args(kind))), None)
    if inner and typing.get_origin(kind) is dict:
        is_fleets = typing.get_args(kind)[1] is FleetConfig
        return {"additionalProperties": {"$ref": "#/properties/fleet"} if is_fleets else inner}
    return None if typing.get_origin(kind) is tuple else inner


def wanted():
    kinds = {"config": Config, "fleet": FleetConfig}
    return {name: {"type": "object", **schema_of(kind)} for name, kind in kinds.items()}


if __name__ == "__main__":
    text = SCHEMA.read_text()
    for name, schema in wanted().items():
        text = re.sub(f'(?m)^    "{name}": .*', f'    "{name}": {json.dumps(schema)},', text)
    SCHEMA.write_text(text)
