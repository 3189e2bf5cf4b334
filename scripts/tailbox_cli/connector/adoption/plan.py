"""Deciding how to adopt a table, from what was read about it. Pure.

tailbox replaces the old connector only if its own records are the same for the old topics' consumers. Otherwise the
old connector keeps publishing the old table, and triggers copy events between the two tables.
"""

import re
from collections.abc import Iterator

import msgspec

from tailbox.codec.records import AGGREGATE_TYPE, format_topic_name
from tailbox.storage.adopted_table import TEXT_TYPES, EventColumns, Publication, RowSummary, SourceTable
from tailbox_cli.connector.adoption.old_connector import ROUTED_BY_VALUE, OldConnector, matches_any_pattern
from tailbox_cli.formatting import format_count

_JSON_TYPES = frozenset({"json", "jsonb"})
_TYPE_NAMES = ("type", "eventtype", "event_type", "event_name", "message_type")
_MESSAGE_PREFIXES = r"tailbox.*"
_OUTBOX = "tailbox.outbox"


class AdoptionInputs(msgspec.Struct, kw_only=True):
    table: SourceTable
    connector: OldConnector
    columns: EventColumns
    rows: RowSummary
    publication: Publication | None
    topic_prefix: str
    topic_names: list[str] | None  # every topic of the cluster, or None if Kafka is unreachable
    has_outbox_table: bool = False
    has_publisher: bool = False


class AdoptionPlan(msgspec.Struct, kw_only=True):
    inputs: AdoptionInputs
    blockers: list[str] = []  # why it cannot be adopted
    # How tailbox's records would differ from the old ones. If there is any, the old connector stays.
    differences: list[str] = []
    moves_table: bool = False  # False: a trigger copies each new row
    narrows_publication: bool = False
    connector_changes: dict[str, str] = {}
    topic_to_create: str | None = None
    # For the copy from tailbox.outbox to the old table. See storage.adopted_table.copy_outbox_inserts_back.
    reverse_sources: dict[str, str] | None = None
    reverse_types: dict[str, str] | None = None
    changes: list[str] = []
    warnings: list[str] = []

    @property
    def keeps_old_connector(self) -> bool:
        return bool(self.differences)


def find_event_columns(table: SourceTable, connector: OldConnector, type_column: str | None) -> EventColumns:
    """The router's config names every column but the event type's. The names may not exist in `table`."""
    type_candidates = [
        connector.get_router_option("table.field.event.type"),
        *(column for column, _, name in connector.placements if name.lower().replace("-", "_") in _TYPE_NAMES),
        *(column for name in _TYPE_NAMES for column in table.columns if column.lower() == name),
    ]
    return EventColumns(
        id=connector.get_router_option("table.field.event.id", "id"),
        aggregatetype=connector.get_router_option("route.by.field", "aggregatetype"),
        aggregateid=connector.get_router_option("table.field.event.key", "aggregateid"),
        type=type_column or next((name for name in type_candidates if name in table.columns), "type"),
        payload=connector.get_router_option("table.field.event.payload", "payload"),
    )


def find_shape_blockers(table: SourceTable, connector: OldConnector, columns: EventColumns) -> Iterator[str]:
    if connector.router_alias is None:
        yield "The old connector does not use Debezium's EventRouter, so its records are not outbox events."
        return
    for field, column in msgspec.structs.asdict(columns).items():
        if column not in table.columns:
            advice = "Pass --type-column NAME." if field == "type" else "Check that the connector is this table's."
            yield f"{table.qualified_name} has no column {column} for the event's {field}. {advice}"
    payload = table.columns.get(columns.payload)
    if payload and payload.type_name not in _JSON_TYPES | TEXT_TYPES:
        yield f"Column {columns.payload} is {payload.type_name}, and tailbox payloads are JSON."


def _find_row_blockers(rows: RowSummary) -> Iterator[str]:
    consequence = "and tailbox.outbox would refuse the producer's next such row"
    if rows.has_invalid_json:
        yield f"Some payloads are not JSON, {consequence}."
    if rows.oversize_count:
        yield f"The payload is over 1,000,000 bytes in {format_count(rows.oversize_count, 'row')}, {consequence}."
    if rows.invalid_name_count:
        row_count = format_count(rows.invalid_name_count, "row")
        yield f"The aggregate type, aggregate id or type is NULL, empty or too long in {row_count}, {consequence}."


def _list_aggregate_types(inputs: AdoptionInputs) -> list[str]:
    """Producers that delete their rows leave only topics to go by."""
    from_topics = inputs.connector.find_aggregate_types(inputs.topic_names or []) or []
    return sorted({*inputs.rows.aggregate_types, *from_topics})


def _convert_aggregate_type(aggregate_type: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", aggregate_type)


def _find_config_differences(inputs: AdoptionInputs) -> Iterator[str]:
    connector, config = inputs.connector, inputs.connector.config
    own_pattern = format_topic_name(inputs.topic_prefix, ROUTED_BY_VALUE)
    if connector.topic_pattern != own_pattern or connector.has_custom_route_regex:
        yield f"its topics are {connector.topic_pattern}, and tailbox's are {own_pattern}"
    for key in ("key.converter", "value.converter"):
        if not config.get(key, "").endswith(".StringConverter"):
            yield f"its {key} is {config.get(key, 'the default of its workers')}, and tailbox sends plain text"
    if not config.get("header.converter", ".StringConverter").endswith((".StringConverter", ".SimpleHeaderConverter")):
        yield f"its header.converter is {config['header.converter']}"
    for column, location, name in connector.placements:
        if (column, location, name) != (inputs.columns.type, "header", "type"):
            yield f"it sends column {column} as {location} {name}"
    for option in ("table.expand.json.payload", "route.tombstone.on.empty.payload", "table.field.event.timestamp"):
        if connector.get_router_option(option).lower() not in ("", "false"):
            yield f"it sets {option}"
    if other_transforms := [alias for alias in connector.transforms if alias != connector.router_alias]:
        yield f"it has the further transforms {', '.join(other_transforms)}"
    for key in config:
        if re.match(r"column\.(mask|truncate)|producer\.override\.(partitioner|interceptor|bootstrap)", key):
            yield f"it sets {key}"


def _find_table_differences(inputs: AdoptionInputs) -> Iterator[str]:
    table = inputs.table
    if (id_type := table.columns[inputs.columns.id].type_name) != "uuid":
        yield f"its event ids are {id_type}, and tailbox's are UUIDs"
    if (
        column := inputs.connector.get_router_option("tracing.span.context.field", "tracingspancontext")
    ) in table.columns:
        yield f"it continues traces from column {column}"
    if inputs.rows.null_payload_count:
        yield "it sends NULL payloads, and tailbox sends JSON null"
    for aggregate_type in _list_aggregate_types(inputs):
        if not AGGREGATE_TYPE.fullmatch(aggregate_type):
            yield f"aggregate type {aggregate_type} is {_convert_aggregate_type(aggregate_type)} in tailbox"
    if inputs.has_publisher:
        yield "tailbox.outbox is being published already, so its events could overtake the old connector's"


def _can_move_table(inputs: AdoptionInputs) -> bool:
    columns = inputs.table.columns
    return (
        not inputs.has_outbox_table
        and inputs.columns == EventColumns()
        and columns.keys() == set(EventColumns.__struct_fields__)
        and columns["payload"].type_name in _JSON_TYPES
        and all(columns[name].type_name in TEXT_TYPES for name in ("aggregatetype", "aggregateid", "type"))
    )


def _plan_replacement(plan: AdoptionPlan) -> None:
    inputs, name = plan.inputs, plan.inputs.table.qualified_name
    if plan.moves_table:
        plan.changes.append(
            f"Move {name} to tailbox.outbox, and leave a view under the old name. Writers wait while one index is "
            f"built over {format_count(inputs.rows.row_count, 'row')}."
        )
        plan.warnings.append("A DELETE through the view reports success and keeps the row. Schedule `tailbox prune`.")
    elif inputs.table.columns[inputs.columns.payload].type_name != "jsonb":
        plan.warnings.append("Payloads are sent as jsonb prints them: the same JSON, with other spacing and key order.")
    if inputs.publication and inputs.publication.membership == "table":
        plan.changes.append(f"Remove {name} from publication {inputs.publication.name}.")
    if inputs.publication and inputs.connector.config.get("publication.autocreate.mode") != "disabled":
        plan.connector_changes["publication.autocreate.mode"] = "disabled"
    # Without heartbeats its slot would never pass the adoption, since it gets no more rows.
    if inputs.connector.config.get("heartbeat.interval.ms", "0").strip() == "0":
        plan.connector_changes["heartbeat.interval.ms"] = "1000"
        if inputs.topic_names is not None and inputs.connector.heartbeat_topic not in inputs.topic_names:
            plan.topic_to_create = inputs.connector.heartbeat_topic
            plan.changes.append(f"Create topic {plan.topic_to_create} for the old connector's heartbeats.")
    plan.warnings.append("A new row is refused if its payload is NULL, or its aggregate type has a dot.")


def _plan_reverse_copy(plan: AdoptionPlan) -> None:
    inputs, table = plan.inputs, plan.inputs.table
    sources = {column: field for field, column in reversed(msgspec.structs.asdict(inputs.columns).items())}
    sources[inputs.columns.aggregatetype] = "aggregatetype"
    if table.columns[inputs.columns.id].type_name not in {"uuid", *TEXT_TYPES}:
        del sources[inputs.columns.id]
    timestamp_column = inputs.connector.get_router_option("table.field.event.timestamp")
    for name, column in table.columns.items():
        if column.type_name.startswith("timestamp") and (column.is_required or name == timestamp_column):
            sources[name] = "created_at"
    if missing := [name for name, column in table.columns.items() if column.is_required and name not in sources]:
        plan.warnings.append(
            f"Events from tailbox.emit do not reach the old topics, because {', '.join(missing)} has no default. "
            f"While those topics have consumers, keep inserting into {table.qualified_name}."
        )
        return
    plan.reverse_sources, scope = sources, "every aggregate type"
    # A record for a topic that does not exist could block the old connector.
    if inputs.topic_names is not None and inputs.connector.find_aggregate_types(inputs.topic_names) is not None:
        plan.reverse_types = {_convert_aggregate_type(name): name for name in _list_aggregate_types(inputs)}
        scope = ", ".join(plan.reverse_types) or "no aggregate type, since none has an old topic"
    plan.changes.append(f"Copy events from tailbox.emit to {table.qualified_name} by a trigger, for: {scope}.")


def _plan_coexistence(plan: AdoptionPlan) -> None:
    inputs = plan.inputs
    if inputs.connector.topic_pattern.rpartition(".")[0] == inputs.topic_prefix:
        plan.blockers.append(
            f"tailbox's records would go to the old topics, {inputs.connector.topic_pattern}, whose consumers expect "
            "another format. Set TAILBOX_TOPIC_PREFIX to a new prefix, and adopt again."
        )
    if plan.narrows_publication and inputs.connector.config.get("publication.autocreate.mode") != "disabled":
        plan.connector_changes["publication.autocreate.mode"] = "disabled"
    _plan_reverse_copy(plan)


def _plan_connector_changes(plan: AdoptionPlan) -> None:
    connector, config = plan.inputs.connector, plan.inputs.connector.config
    # tailbox's logical messages would go to a topic of the old connector that may not exist, and block it.
    excluded = config.get("message.prefix.exclude.list", "")
    if connector.publication_name and not config.get("message.prefix.include.list"):  # noqa: SIM102
        if not matches_any_pattern(excluded, "tailbox.heartbeat"):
            plan.connector_changes["message.prefix.exclude.list"] = f"{excluded},{_MESSAGE_PREFIXES}".lstrip(",")
    if not plan.connector_changes:
        return
    listing = ", ".join(f"{key}={value}" for key, value in plan.connector_changes.items())
    if connector.name is None:
        plan.blockers.append(f"The old connector needs {listing}. Deploy that, and pass the new config.")
    else:
        plan.changes.append(f"Set {listing} on connector {connector.name}, which restarts its task.")


def build_plan(inputs: AdoptionInputs) -> AdoptionPlan:
    """`inputs` must have no blocker from `find_shape_blockers`."""
    plan = AdoptionPlan(inputs=inputs, blockers=list(_find_row_blockers(inputs.rows)))
    connector, name = inputs.connector, inputs.table.qualified_name
    membership = inputs.publication.membership if inputs.publication else None
    if connector.publication_name and membership is None:
        plan.blockers.append(f"Publication {connector.publication_name} does not carry {name}, so no connector does.")
    if not connector.publication_name and connector.captures_table(_OUTBOX):
        plan.blockers.append("The old connector would capture tailbox's tables too. Give it a table.include.list.")
    plan.differences = [*_find_config_differences(inputs), *_find_table_differences(inputs)]
    if not plan.differences and not _can_move_table(inputs) and membership not in ("table", "all_tables"):
        plan.differences.append(f"it cannot be made to ignore {name}, which no publication lists by name")
    plan.moves_table = not plan.keeps_old_connector and _can_move_table(inputs)
    if not plan.moves_table:
        plan.changes.append(f"Copy each new row of {name} to tailbox.outbox by a trigger, in the same transaction.")
    if membership == "all_tables" and (not plan.keeps_old_connector or connector.captures_table(_OUTBOX)):
        plan.narrows_publication = True
        plan.changes.append(
            f"Recreate the FOR ALL TABLES publication {connector.publication_name} with the same options and a list "
            "of tables. Tables that you create later must be added to it."
        )
    if plan.keeps_old_connector:
        _plan_coexistence(plan)
    else:
        _plan_replacement(plan)
    _plan_connector_changes(plan)
    if inputs.topic_names is None:
        plan.warnings.append("Kafka is unreachable, so only the aggregate types in the table's rows were checked.")
    plan.warnings.append(
        "A new row is refused unless its payload is JSON of at most 1,000,000 bytes, and its aggregate id and type "
        "have 1 to 255 characters."
    )
    return plan
