"""Configuration mistakes give one clear message on the command line."""

from lab.databases import replace_port
from tailbox_cli.stack.state import find_free_port


def test_each_mistake_gives_one_clear_message(pipeline, stack):
    closed, target = find_free_port(), "apps.steps:consumer"
    pipeline.get_flag_path("broken.py").write_text("1 / 0")
    wrong_password = pipeline.url.replace(stack.state.postgres_password, "s3cret")
    for arguments, environment, message in [
        (["migrate"], {"TAILBOX_DATABASE_URL": replace_port(pipeline.url, closed)}, "Connection refused"),
        (["migrate"], {"TAILBOX_DATABASE_URL": wrong_password}, "password authentication failed"),
        (["migrate", "--grant", "producer=nobody_at_all"], {}, "does not exist"),
        (["register"], {"TAILBOX_DATABASE_URL": ""}, "TAILBOX_DATABASE_URL is not set"),
        (["register"], {"TAILBOX_DATABASE_URL": pipeline.consumer_url}, "tailbox migrate"),
        (["register"], {"TAILBOX_CONNECT_URL": f"127.0.0.1:{closed}"}, "Connect does not answer"),
        (["register", "--name", "My-Service"], {}, "lower-case"),
        (["consume", target], {"TAILBOX_KAFKA_BOOTSTRAP_SERVERS": f"127.0.0.1:{closed}"}, "Kafka at"),
        (["consume", target], {"TAILBOX_KAFKA_NO_SUCH": "1"}, "no.such"),
        (
            ["consume", target],
            {"TAILBOX_CONSUMER_DATABASE_URL": stack.state.database_url("postgres")},
            "tailbox migrate",
        ),
        (["consume", target, "--listen", "nowhere"], {}, "HOST:PORT"),
        (["consume", "apps.steps"], {}, "MODULE:NAME"),
        (["consume", "apps.steps:nope"], {}, "Did you mean apps.steps:consumer"),
        (["consume", "nope:consumer"], {}, "No module named"),
        (["consume", "broken.py:consumer"], {}, "broken.py:1"),
        (["recover", "--consumer", "nope"], {}, "no consumer 'nope'"),
    ]:
        error = pipeline.run_cli(*arguments, expect=1, **environment).stderr
        assert message in error and error.splitlines()[-1].startswith("Error: "), arguments
        assert "s3cret" not in error and stack.state.postgres_password not in error
    assert pipeline.run_cli_json("audit", expect=3, TAILBOX_DATABASE_URL=wrong_password)["status"] == "unknown"
    assert (
        pipeline.run_cli_json("health", expect=3, TAILBOX_DATABASE_URL=wrong_password)["first_broken_stage"] == "slot"
    )
    pipeline.run_cli("health", "--no-such-flag", expect=3)
