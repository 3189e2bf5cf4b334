from contextlib import closing

import psycopg
import pytest

import tailbox
from lab.databases import Database
from lab.servers import make_unique_name
from support import PipelineFixture, fetch_value


def test_nobody_needs_to_be_a_superuser(pipeline):
    for connection in (pipeline.outbox, pipeline.sink):
        connection.execute("DROP SCHEMA tailbox CASCADE")
    roles = {kind: make_unique_name(kind) for kind in ("owner", "producer", "consumer", "relay")}
    for role in roles.values():
        pipeline.outbox.execute(t"CREATE ROLE {role:i} LOGIN PASSWORD 'pw'")
    for database in (pipeline.name, f"{pipeline.name}_consumer"):
        pipeline.outbox.execute(t"ALTER DATABASE {database:i} OWNER TO {roles['owner']:i}")
    pipeline.sink.execute("GRANT ALL ON applied, applied_id_seq TO PUBLIC")

    def login(kind):
        urls = {"TAILBOX_DATABASE_URL": pipeline.url, "TAILBOX_CONSUMER_DATABASE_URL": pipeline.consumer_url}
        return {name: f"postgresql://{roles[kind]}:pw@{url.partition('@')[2]}" for name, url in urls.items()}

    pipeline.run_cli("migrate", **login("owner"))
    consume = ("consume", "apps.steps:consumer", "--until-idle")
    assert f"--grant consumer={roles['consumer']}" in pipeline.run_cli(*consume, expect=1, **login("consumer")).stderr
    assert (
        "GRANT SELECT ON tailbox.outbox TO tailbox_connector;"
        in pipeline.run_cli("register", expect=1, **login("owner")).stderr
    )
    grants = [f"--grant={kind}={roles[kind]}" for kind in ("producer", "consumer", "relay")]
    pipeline.run_cli("migrate", *grants, "--grant=connector=tailbox_connector", **login("owner"))
    pipeline.run_cli("register", **login("owner"))
    with psycopg.connect(login("producer")["TAILBOX_DATABASE_URL"]) as producer:
        tailbox.once(producer, "k", {}, lambda: tailbox.emit(producer, "order", 1, "Step", {"n": 0}))
    pipeline.wait_for_records(1)
    pipeline.run_cli(*consume, **login("consumer"))
    pipeline.run_cli("health", **login("owner"))
    pipeline.run_cli("unregister", "--yes", **login("owner"))
    pipeline.emit(1, 1)
    pipeline.run_cli("relay", "--until-idle", **login("relay"))
    pipeline.consume()
    assert pipeline.fetch_applied() == [0, 1]


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("version", ["14", "15", "16", "17"])
def test_older_servers_do_the_whole_job(stack, tmp_path, version):
    with closing(Database(tmp_path, stack.state, version)) as server:
        server.start()
        with closing(PipelineFixture.create_on_server(stack, server.port, tmp_path)) as pipeline:
            assert fetch_value(pipeline.outbox, "SHOW server_version").startswith(version)
            # A slot that is older than its publication cannot decode the first event.
            pipeline.outbox.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", (pipeline.name,))
            pipeline.emit("a", 0)
            pipeline.outbox.execute(t"CREATE PUBLICATION {pipeline.name:i} FOR TABLE tailbox.outbox")
            assert "older than its publication" in pipeline.run_cli("register", expect=1).stderr
            pipeline.run_cli("recover")
            pipeline.emit_steps(99, first=1)
            pipeline.emit("bad", 100, do="fail")
            pipeline.wait_for_records(101)
            pipeline.consume(max_attempts=1)
            pipeline.run_cli("parked", "discard", "--aggregate", "order/bad", "--yes")
            pipeline.assert_once_and_in_order(100)
            for command in ("doctor", "health", "audit"):
                pipeline.run_cli(command)
            assert pipeline.run_cli_json("prune", "--older-than", "0", "--yes")["deleted"]["outbox"] == 101
