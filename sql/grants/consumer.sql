-- For a consumer, in its own database. psql -v role=NAME -f consumer.sql
GRANT USAGE ON SCHEMA tailbox TO :"role";
GRANT SELECT, INSERT, UPDATE, DELETE
    ON tailbox.consumers, tailbox.batch_lock, tailbox.subscriptions, tailbox.positions, tailbox.processed_events,
       tailbox.parked_events, tailbox.blocked_aggregates, tailbox.aggregate_versions, tailbox.effects,
       tailbox.circuits, tailbox.processes, tailbox.starts, tailbox.backfills, tailbox.backfill_pages,
       tailbox.ignored_types
    TO :"role";
GRANT SELECT, INSERT, UPDATE, DELETE ON tailbox.effect_registrations TO :"role";
GRANT SELECT, INSERT ON tailbox.operator_actions TO :"role";
