"""Steps that change the session's state. A later event must not see the change."""

from datetime import datetime

lazy import django.db
lazy import sqlalchemy

from postgres.differential.step import TENANT_ROLE, define_function, register_step

# Each row shows the schema, role and settings under which it was written.
STAMPED_TABLES = (
    """
    CREATE TABLE stamped (
        id bigserial, aggregate text, n int, moment timestamptz, day date, duration interval,
        role_name text DEFAULT current_user,
        tenant text DEFAULT nullif(current_setting('app.tenant', true), ''),
        work_mem text DEFAULT current_setting('work_mem'),
        replication_role text DEFAULT current_setting('session_replication_role')
    );
    CREATE TABLE tenant_a.stamped (LIKE stamped INCLUDING ALL);
    CREATE TABLE tenant_b.stamped (LIKE stamped INCLUDING ALL);
    CREATE TABLE triggering (aggregate text);
    CREATE TABLE defaulting (aggregate text, tenant text DEFAULT set_config('app.tenant', 'from default', true));
    CREATE VIEW private.setting_view AS SELECT set_config('app.tenant', 'from view', true);
    CREATE PROCEDURE public.use_tenant_b() LANGUAGE sql AS 'SET LOCAL search_path = tenant_b, public'
    """,
    define_function("run_statement(statement text)", "EXECUTE statement"),
    define_function("use_tenant(name text)", "PERFORM set_config('app' || '.tenant', name, true)"),
    define_function("use_tenant_role()", f"SET LOCAL ROLE {TENANT_ROLE}"),
    define_function("use_tenant_a()", "SET search_path = tenant_a, public"),
    define_function("set_on_insert()", "SET LOCAL app.tenant = 'from trigger'; RETURN NEW", "trigger"),
    "CREATE TRIGGER set_on_insert BEFORE INSERT ON triggering FOR EACH ROW EXECUTE FUNCTION set_on_insert()",
)

STATE_CHANGES = {
    "local_search_path": "SET LOCAL search_path = tenant_a, public",
    "session_search_path": "SET search_path = tenant_b, public",
    "search_path_after_comment": "/* tenant */ set\nlocal search_path to tenant_a, public",
    "search_path_in_second_statement": "SELECT 1; SET LOCAL search_path = tenant_a, public",
    "search_path_by_set_config": "SELECT set_config('search_path', 'tenant_a, public', true)",
    "search_path_by_pg_settings": "UPDATE pg_settings SET setting = 'tenant_a, public' WHERE name = 'search_path'",
    "search_path_in_function": "SELECT public.use_tenant_a()",
    "search_path_in_procedure": "CALL public.use_tenant_b()",
    "search_path_in_block": "DO $$ BEGIN SET LOCAL search_path = tenant_b, public; END $$",
    "local_role": f"SET LOCAL ROLE {TENANT_ROLE}",
    "session_role": f"SET ROLE {TENANT_ROLE}",
    "session_authorization": f"SET LOCAL SESSION AUTHORIZATION {TENANT_ROLE}",
    "role_in_function": "SELECT public.use_tenant_role()",
    "custom_setting": "SET LOCAL app.tenant = 'direct'",
    "session_custom_setting": "SELECT set_config('app.tenant', 'session', false)",
    "custom_setting_in_function": "SELECT public.use_tenant('from function')",
    "custom_setting_in_view": "SELECT * FROM private.setting_view",
    "custom_setting_in_trigger": "INSERT INTO public.triggering VALUES ('any')",
    "custom_setting_in_default": "INSERT INTO public.defaulting VALUES ('any')",
    "time_zone": "SET LOCAL TIME ZONE 'Asia/Tokyo'",
    "date_style": "SET LOCAL DateStyle = 'SQL, DMY'",
    "interval_style": "SET LOCAL IntervalStyle = sql_standard",
    "work_mem": "SET LOCAL work_mem = '77MB'",
    "replication_role": "SELECT set_config('session_replication_role', 'local', true) WHERE current_user = 'postgres'",
    "reset_all": "RESET ALL",
    "close_all": "CLOSE ALL",
    "shadowing_temporary_table": "CREATE TEMP TABLE IF NOT EXISTS stamped ON COMMIT DROP AS TABLE public.stamped",
    "shadowing_temporary_table_in_function": (
        "SELECT public.run_statement('CREATE TE' || 'MP TABLE IF NOT EXISTS stamped ON COMMIT DROP "
        "AS TABLE public.stamped')"
    ),
}


def write_stamped_row(context):
    moment, day, duration = datetime(2027, 1, 2, 3), "01/02/2027", "-1 2:00:00"
    context.tx.insert("stamped", aggregate=context.aggregate, n=context.n, moment=moment, day=day, duration=duration)


def _send_statement(context, statement):
    """Send `statement` by one of the routes that a handler has."""
    match context.rng.choice(["execute", "defer", "connection", *([context.orm] * 2 if context.orm else [])]):
        case "execute":
            context.tx.execute(statement)
        case "defer":
            context.defer_any_statement(statement)
        case "connection":
            context.tx.connection.cursor().execute(statement)
        case "django":
            django.db.connection.cursor().execute(statement)
        case "sqlalchemy":
            context.tx.session.execute(sqlalchemy.text(statement))


def _register_state_change(name, statement):
    @register_step(*STAMPED_TABLES, name=name, is_stateless=False)
    def change_state(context):
        if context.choose(0.5):
            write_stamped_row(context)
        if context.choose(0.25):
            _send_statement(context, statement)
        if context.choose(0.2):
            context.record("state", context.fetch_value("SELECT current_schema || current_user"))
        write_stamped_row(context)


for _name, _statement in STATE_CHANGES.items():
    _register_state_change(_name, _statement)


@register_step(*STAMPED_TABLES, is_stateless=False)
def custom_setting_in_queued_inserts(context):
    """No statement is sent while the handlers run: the setting changes inside the queue."""
    if context.choose(0.2):
        context.tx.insert(context.rng.choice(["triggering", "defaulting"]), aggregate=context.aggregate)
    write_stamped_row(context)


@register_step(*STAMPED_TABLES, is_stateless=False)
def custom_setting_in_queued_statements(context):
    if context.choose(0.2):
        context.tx.defer("SELECT public.use_tenant(%s)", (context.aggregate,))
    elif context.choose(0.2):
        context.tx.defer("INSERT INTO triggering VALUES (%s)", (context.aggregate,))
    write_stamped_row(context)


@register_step(*STAMPED_TABLES, is_stateless=False)
def search_path_set_and_restored(context):
    context.tx.execute(t"SET search_path = {context.rng.choice(['tenant_a', 'tenant_b']):i}, public")
    for _ in range(context.rng.choice([1, 20])):
        write_stamped_row(context)
    context.tx.execute("RESET search_path")
    write_stamped_row(context)


@register_step(is_composable=False, is_stateless=False)
def read_only_transaction(context):
    if context.choose(0.2):
        context.tx.execute("SET TRANSACTION READ ONLY")
        context.fetch_value("SELECT count(*) FROM observations")
    else:
        context.record("writable")


@register_step(is_stateless=False)
def temporary_table_dropped_on_commit(context):
    context.tx.execute("CREATE TEMP TABLE staging (n int) ON COMMIT DROP")
    context.tx.insert("staging", n=context.n)
    context.record("staged", context.fetch_value("SELECT array_agg(n) FROM staging"))


@register_step(is_stateless=False)
def temporary_table_emptied_on_commit(context):
    context.tx.execute("CREATE TEMP TABLE IF NOT EXISTS scratch (n int) ON COMMIT DELETE ROWS")
    context.tx.insert("scratch", n=context.n)
    context.record("scratch", context.fetch_value("SELECT array_agg(n) FROM scratch"))


@register_step(is_stateless=False)
def cursor_left_open(context):
    context.record("cursors", context.fetch_value("SELECT count(*) FROM pg_cursors WHERE name = 'numbers'"))
    context.tx.execute("DECLARE numbers CURSOR FOR SELECT generate_series(1, 9)")
    context.record("fetched", context.fetch_value("FETCH numbers"))


@register_step(is_composable=False, is_stateless=False)
def savepoint_left_open(context):
    """An event that rolls back to a savepoint that it did not create fails, and undoes nobody's writes."""
    if context.choose(0.3):
        context.tx.execute("SAVEPOINT earlier")
    elif context.choose(0.1):
        context.tx.execute("ROLLBACK TO earlier")
    context.record("written")


@register_step(
    """
    CREATE TABLE carts (key text PRIMARY KEY, aggregate text);
    CREATE TABLE cart_items (key text REFERENCES carts DEFERRABLE INITIALLY DEFERRED, aggregate text)
    """,
    is_composable=False,
    is_stateless=False,
)
def constraints_set_immediate(context):
    key = f"{context.aggregate}/{context.n}"
    context.tx.insert("cart_items", key=key, aggregate=context.aggregate)
    if context.choose(0.95):
        context.tx.insert("carts", key=key, aggregate=context.aggregate)
    if context.choose(0.2):
        context.tx.execute("SET CONSTRAINTS ALL IMMEDIATE")


@register_step()
def advisory_locks(context):
    context.tx.defer("SELECT pg_advisory_xact_lock(hashtext(%s))", (context.aggregate,))
    context.record("acquired", context.fetch_value("SELECT pg_try_advisory_xact_lock(7, %s)", context.n))
    if context.choose(0.3):
        context.tx.execute("SELECT pg_advisory_lock(8, %s)", (context.n,))
        context.record("released", context.fetch_value("SELECT pg_advisory_unlock(8, %s)", context.n))
