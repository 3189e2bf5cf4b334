-- For `tailbox relay`, and enough for `health` and `audit`. psql -v role=NAME -f relay.sql
GRANT USAGE ON SCHEMA tailbox TO :"role";
GRANT SELECT ON tailbox.outbox, tailbox.commits TO :"role";
GRANT SELECT, UPDATE ON tailbox.publisher TO :"role";
