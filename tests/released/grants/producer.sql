-- For an application that emits events. psql -v role=NAME -f producer.sql
GRANT USAGE ON SCHEMA tailbox TO :"role";
GRANT INSERT ON tailbox.outbox TO :"role";
GRANT SELECT, INSERT, UPDATE (reply) ON tailbox.requests TO :"role";
