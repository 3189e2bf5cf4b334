"""A consumer's contract as an AsyncAPI 3 document. msgspec and Pydantic generate the payload schemas."""

import re
from typing import Any

import msgspec
lazy import pydantic

from tailbox.codec.payload_types import needs_pydantic
from tailbox.consumer.contract import Contract
from tailbox.errors import SetupError

type Schema = dict[str, Any]

_REF_PREFIX = "#/components/schemas/"
_NATIVE_HEADERS = frozendict(
    id={"type": "string", "format": "uuid", "description": "The event's id, by which duplicates are dropped."},
    created_at={"type": "string", "format": "date-time"},
    version={"type": ["string", "null"], "pattern": "^[0-9]+$", "description": "The aggregate's version."},
    schema_version={"type": "string", "pattern": "^[0-9]+$", "default": "1"},
    traceparent={"type": ["string", "null"], "description": "W3C Trace Context."},
    metadata={"type": ["string", "null"], "description": "A JSON object of strings."},
)
# The keywords whose values are schemas: one, a list of them, or a map of them.
_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames", "not", "contains")
_SUBSCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")


def _convert_to_draft_7(schema: Any) -> Any:
    """AsyncAPI extends JSON Schema draft 7, while both libraries write 2020-12 with an OpenAPI discriminator."""
    if not isinstance(schema, dict):
        return schema
    converted = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            converted[keyword] = _convert_to_draft_7(value)
        elif keyword in _SUBSCHEMA_LIST_KEYWORDS:
            converted[keyword] = list(map(_convert_to_draft_7, value))
        elif keyword in _SUBSCHEMA_MAP_KEYWORDS:
            converted[keyword] = {name: _convert_to_draft_7(member) for name, member in value.items()}
    if "prefixItems" in converted:
        converted["additionalItems"] = converted.pop("items", True)
        converted["items"] = converted.pop("prefixItems")
    if isinstance(discriminator := converted.get("discriminator"), dict):
        converted["discriminator"] = discriminator["propertyName"]
    return converted


def _generate_schemas(payload_types: list[Any]) -> tuple[list[Schema], dict[str, Schema]]:
    """Return a schema for each of `payload_types`, and the named components that they refer to."""
    pydantic_indexes = [index for index, payload_type in enumerate(payload_types) if needs_pydantic(payload_type)]
    msgspec_types = [Any if index in pydantic_indexes else member for index, member in enumerate(payload_types)]
    generated, components = msgspec.json.schema_components(msgspec_types, ref_template=_REF_PREFIX + "{name}")
    schemas = list(generated)
    if pydantic_indexes:
        prefix = "pydantic." if components else ""  # the two libraries may choose the same name
        by_index, definitions = pydantic.TypeAdapter.json_schemas(
            [(index, "validation", pydantic.TypeAdapter(payload_types[index])) for index in pydantic_indexes],
            ref_template=_REF_PREFIX + prefix + "{model}",
        )
        for (index, _), schema in by_index.items():
            schemas[index] = schema
        components |= {prefix + name: schema for name, schema in definitions.get("$defs", {}).items()}
    return list(map(_convert_to_draft_7, schemas)), {name: _convert_to_draft_7(s) for name, s in components.items()}


def _create_key(name: str, taken: dict[str, Any]) -> str:
    """Return an unused key that AsyncAPI allows, and that needs no escaping in a $ref."""
    key = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    while key in taken:
        key += "_"
    return key


def _build_headers_schema(contract: Contract, event_type: str | None, schema_version: int | None) -> Schema:
    type_schema = {"type": "string"} | ({} if event_type is None else {"const": event_type})
    if (record_format := contract.record_format) is not None:
        has_type_header = not (record_format.type_field or record_format.event_type or record_format.cloudevents)
        properties: Schema = {record_format.id_header: {"type": "string"}}
        properties |= {record_format.type_header: type_schema} if has_type_header else {}
        return {"type": "object", "properties": properties}
    properties = {"type": type_schema, **_NATIVE_HEADERS}
    if schema_version is not None:
        properties["schema_version"] = {"type": "string", "const": str(schema_version)}
    return {"type": "object", "required": ["id", "type"], "properties": properties}


def build_document(contract: Contract, document_version: str) -> dict[str, Any]:
    """A handler is not bound to a topic, so every channel lists every message."""
    types_by_message: dict[tuple[str | None, int | None], list[Any]] = dict(contract.payload_types.items())
    if contract.catch_all_payload_types:
        types_by_message[None, None] = contract.catch_all_payload_types
    try:
        schemas, components = _generate_schemas([member for members in types_by_message.values() for member in members])
    except (TypeError, RuntimeError) as error:
        raise SetupError(f"A payload type of consumer {contract.consumer_name!r} has no JSON Schema: {error}") from None
    remaining_schemas = iter(schemas)
    messages: dict[str, Any] = {}
    for (event_type, schema_version), payload_types in types_by_message.items():
        # Every handler of the type must accept the payload.
        required_schemas = [schema for _ in payload_types if (schema := next(remaining_schemas))]
        name = (event_type or "AnyEvent") + ("" if schema_version is None else f".v{schema_version}")
        messages[_create_key(name, messages)] = {
            "name": event_type or "AnyEvent",
            "headers": _build_headers_schema(contract, event_type, schema_version),
            "payload": {"allOf": required_schemas} if len(required_schemas) > 1 else next(iter(required_schemas), {}),
            "bindings": {"kafka": {"key": {"type": "string", "description": "The aggregate id."}}},
        }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": contract.consumer_name, "version": document_version},
        "defaultContentType": "application/json",
        "channels": {
            topic: {"address": topic, "messages": {key: {"$ref": f"#/components/messages/{key}"} for key in messages}}
            for topic in contract.topics
        },
        "operations": {
            f"receive.{topic}": {"action": "receive", "channel": {"$ref": f"#/channels/{topic}"}}
            for topic in contract.topics
        },
        "components": {"messages": messages, "schemas": components},
    }
