-- For Debezium, whose role also needs LOGIN and REPLICATION. psql -v role=NAME -f connector.sql
GRANT USAGE ON SCHEMA tailbox TO :"role";
GRANT SELECT ON tailbox.outbox TO :"role";
GRANT EXECUTE ON FUNCTION tailbox.heartbeat() TO :"role";
