"""Reading everything that an adoption depends on, and applying its plan."""

from pathlib import Path

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.cimpl import NewTopic

from tailbox.clients import postgres
from tailbox.clients.kafka import TIMEOUT_SECONDS, Brokers
from tailbox.errors import SetupError
from tailbox.settings import BROKERS, Settings
from tailbox.storage import adopted_table, migrations, publisher_state
from tailbox.storage.slots import read_slot
from tailbox_cli.connector.adoption.old_connector import find_old_connector, read_config_file
from tailbox_cli.connector.adoption.plan import (
    AdoptionInputs,
    AdoptionPlan,
    build_plan,
    find_event_columns,
    find_shape_blockers,
)
from tailbox_cli.connector.rest_client import Connect


def _list_all_topics(settings: Settings) -> list[str] | None:
    if BROKERS not in settings.values:
        return None
    brokers = Brokers(settings)
    try:
        return sorted(brokers.admin.list_topics(timeout=TIMEOUT_SECONDS).topics)
    except KafkaException:
        return None


def plan_adoption(
    settings: Settings,
    table_name: str,
    *,
    slot: str | None = None,
    publication: str | None = None,
    config_file: Path | None = None,
    type_column: str | None = None,
) -> AdoptionPlan:
    """Read the table, its rows, the old connector's config and the topics. Nothing is changed."""
    with postgres.connect(settings.database) as connection:
        if adopted_table.has_adopted_table(connection):
            raise SetupError("This database has an adopted table already. Run `tailbox register` or `tailbox relay`.")
        if (table := adopted_table.read_source_table(connection, table_name)) is None or table.schema == "tailbox":
            raise SetupError(f"There is no table {table_name} to adopt. Write it as SCHEMA.TABLE.")
        if config_file:
            connector = read_config_file(config_file)
        else:
            connector = find_old_connector(settings, connection.info.dbname, table.qualified_name, slot)
        for flag, given, configured in (
            ("--slot", slot, connector.slot_name),
            ("--publication", publication, connector.publication_name),
        ):
            if given and configured and given != configured:
                raise SetupError(f"{flag} is {given}, but the old connector's config has {configured}.")
        if (old_slot := read_slot(connection, connector.slot_name)) is None or not old_slot.is_in_current_database:
            raise SetupError(f"This database has no slot {connector.slot_name}. Start the old connector first.")
        inputs = AdoptionInputs(
            table=table,
            connector=connector,
            columns=find_event_columns(table, connector, type_column),
            rows=adopted_table.RowSummary(),
            publication=adopted_table.read_publication(connection, connector.publication_name or "", table),
            topic_prefix=settings.topic_prefix,
            topic_names=_list_all_topics(settings),
            has_outbox_table=adopted_table.has_outbox_table(connection),
        )
        if blockers := list(find_shape_blockers(table, connector, inputs.columns)):
            return AdoptionPlan(inputs=inputs, blockers=blockers)
        if inputs.has_outbox_table:
            migrations.require_schema(connection, "outbox")
            inputs.has_publisher = publisher_state.read_publisher(connection).mode is not None
        inputs.rows = adopted_table.summarize_rows(connection, table, inputs.columns)
    return build_plan(inputs)


def _prepare_old_connector(settings: Settings, plan: AdoptionPlan) -> None:
    if topic := plan.topic_to_create:
        brokers = Brokers(settings)
        future = brokers.admin.create_topics([NewTopic(topic, 1, -1)], request_timeout=TIMEOUT_SECONDS)[topic]
        brokers.wait_for_result(future, KafkaError.TOPIC_ALREADY_EXISTS)
    if plan.connector_changes:
        connector = plan.inputs.connector
        Connect(settings, name=connector.name).put_config(connector.config | plan.connector_changes)


def apply_adoption(settings: Settings, plan: AdoptionPlan) -> None:
    """The database changes are one short transaction that copies no rows."""
    if plan.blockers:
        raise SetupError(" ".join(plan.blockers))
    inputs, table, publication = plan.inputs, plan.inputs.table, plan.inputs.publication
    _prepare_old_connector(settings, plan)
    with postgres.connect(settings.database) as connection, connection.transaction():
        adopted_table.lock_source_table(connection, table)
        if publication and not plan.keeps_old_connector:
            adopted_table.remove_from_publication(connection, publication, table)
        elif publication and plan.narrows_publication:
            adopted_table.narrow_publication(connection, publication.name, None)
        if plan.moves_table:
            adopted_table.move_table(connection, table)
        else:
            migrations.migrate(connection, "outbox")
            adopted_table.copy_inserts_to_outbox(connection, table, inputs.columns, converts=plan.keeps_old_connector)
        if plan.reverse_sources:
            adopted_table.copy_outbox_inserts_back(connection, table, plan.reverse_sources, plan.reverse_types)
        if not plan.keeps_old_connector:
            publisher_state.record_adoption(connection, inputs.connector.slot_name)
            # Gives the old connector an LSN past the adoption to confirm.
            connection.execute("SELECT pg_logical_emit_message(true, 'tailbox', '')")
