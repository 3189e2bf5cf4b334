import logging

import confluent_kafka
import pytest

import tailbox
from tailbox.clients.kafka import Brokers, resolve_topic_id
from tailbox.settings import Database, Settings
from tailbox_cli.maintenance.retention import parse_duration
from tailbox_cli.stack import env_file

URL = "postgresql://me:p$%40w@db:5433/app"


@pytest.mark.parametrize(
    "text",
    [
        f"TAILBOX_DATABASE_URL={URL}",
        f"\ufeffTAILBOX_DATABASE_URL={URL}\r\n",
        f"# note\n\nexport TAILBOX_DATABASE_URL = '{URL}'  # prod\n",
        f'TAILBOX_DATABASE_URL=" {URL} "\n',
        f"TAILBOX_DATABASE_URL={URL.replace('postgresql', 'postgresql+psycopg')}\n",
        "TAILBOX_DATABASE_URL=host=db port=5433 dbname=app user=me password=p$@w\n",
    ],
)
def test_an_env_file_is_read_in_any_common_format(tmp_path, text):
    (tmp_path / ".env").write_bytes(text.encode())
    expected = {"host": "db", "port": "5433", "dbname": "app", "user": "me", "password": "p$@w"}
    assert Settings.load().consumer_database.parameters == expected


def test_a_flag_wins_over_the_environment_and_that_over_the_file(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("TAILBOX_NAME=file\nTAILBOX_KAFKA_SSL_CA_LOCATION=ca.pem\n")
    assert (Settings.load().name, Settings.load().kafka) == ("file", {"ssl.ca.location": "ca.pem"})
    monkeypatch.setenv("TAILBOX_NAME", "environment")
    assert (Settings.load().name, Settings.load({"TAILBOX_NAME": "flag"}).name) == ("environment", "flag")


def test_an_env_file_that_is_not_utf8_is_refused(tmp_path):
    (tmp_path / ".env").write_text("TAILBOX_NAME=file\n", encoding="utf-16")
    with pytest.raises(tailbox.SetupError, match="UTF-8"):
        Settings.load()


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:s3cret@db/x",
        "postgres://me:a@s3cret@db/x",
        "postgres://me:s3cret/a@db/x",
        "postgres://me:s3cret%zz@db",
        "s3cret",
    ],
)
def test_a_malformed_url_is_explained_without_its_password(url):
    with pytest.raises(tailbox.SetupError, match="percent-encode") as error:
        Database.parse("X", url)
    assert "s3cret" not in str(error.value)


def test_up_keeps_the_users_lines(tmp_path):
    path = tmp_path / ".env"
    path.write_text("# mine\nOTHER='a b'\nA=production\nB=stale")
    env_file.update_env_file(path, {"B": "stale"}, {"A": "1", "B": "2"})
    assert (
        path.read_text() == "# mine\nOTHER='a b'\n# A=production\nA=1\nB=2\n" and path.stat().st_mode & 0o777 == 0o600
    )


@pytest.mark.parametrize(
    ("text", "seconds"), [("14d", 1209600), ("2 weeks", 1209600), ("1h30m", 5400), ("90s", 90), ("0", 0)]
)
def test_a_duration_is_parsed(text, seconds):
    assert parse_duration(text, "X") == seconds


@pytest.mark.parametrize("text", ["14", "-1d", "soon", ""])
def test_an_ambiguous_or_invalid_duration_is_refused(text):
    with pytest.raises(tailbox.SetupError):
        parse_duration(text, "X")


@pytest.mark.parametrize("service", ["TAILBOX_KAFKA", "TAILBOX_KAFKA_BOOTSTRAP", "TAILBOX_CONNECT", "TAILBOX_DATABASE"])
def test_variables_that_kubernetes_injects_for_a_service_are_ignored(service):
    injected = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "9092",
        "SERVICE_PORT_TCP_CLIENTS": "9092",
        "PORT": "tcp://10.0.0.1:9092",
        "PORT_9092_TCP": "tcp://10.0.0.1:9092",
        "PORT_9092_TCP_PROTO": "tcp",
        "PORT_9092_TCP_PORT": "9092",
        "PORT_9092_TCP_ADDR": "10.0.0.1",
    }
    own = {"TAILBOX_KAFKA_SASL_KERBEROS_SERVICE_NAME": "kafka", "TAILBOX_POSTGRES_PORT": "5432"}
    assert Settings({f"{service}_{suffix}": value for suffix, value in injected.items()} | own).values == own


@pytest.mark.parametrize(
    ("mistyped_name", "expected_name"),
    [
        ("TAILBOX_CONSUMER_DATABSE_URL", "TAILBOX_CONSUMER_DATABASE_URL"),
        ("TAILBOX_DATABASE_URI", "TAILBOX_DATABASE_URL"),
        ("TAILBOX_PARTITION", "TAILBOX_PARTITIONS"),
        ("TAILBOX_BOOTSTRAP_SERVERS", "TAILBOX_KAFKA_BOOTSTRAP_SERVERS"),
        ("TAILBOX_PREFIX", "TAILBOX_TOPIC_PREFIX"),
        ("tailbox_name", "TAILBOX_NAME"),
    ],
)
def test_a_mistyped_name_is_logged_with_the_closest_setting(monkeypatch, caplog, mistyped_name, expected_name):
    monkeypatch.setenv(mistyped_name, "value")
    monkeypatch.setenv("TAILBOX_CONSUMER_DATABASE_URL_BILLING", "dbname=billing")
    with caplog.at_level(logging.WARNING, "tailbox"):
        Settings.load()
    assert [record.args for record in caplog.records] == [(mistyped_name, expected_name)]


def test_a_missing_setting_names_the_mistyped_variable():
    with pytest.raises(tailbox.SetupError, match="but TAILBOX_KAFKA_BOOTSTRAP_SERVER is"):
        Brokers(Settings({"TAILBOX_KAFKA_BOOTSTRAP_SERVER": "127.0.0.1:1"}))


def test_an_invalid_value_is_named():
    with pytest.raises(tailbox.SetupError, match=r"TAILBOX_PARTITIONS must be .*, got 'six'"):
        _ = Settings({"TAILBOX_PARTITIONS": "six"}).partitions


@pytest.mark.parametrize(
    ("first_url", "second_url", "expected_count"),
    [
        ("service=a", "service=b", 2),
        ("postgresql://a@db", "postgresql://b@db", 2),
        ("postgresql://a@db/x", "host=db user=a dbname=x", 1),
    ],
)
def test_consumer_databases_are_distinct_if_any_parameter_differs(first_url, second_url, expected_count):
    settings = Settings({"TAILBOX_CONSUMER_DATABASE_URL": first_url, "TAILBOX_CONSUMER_DATABASE_URL_B": second_url})
    assert len(settings.consumer_databases) == expected_count


@pytest.mark.parametrize("reference", ["no_such_module:token", "os:no_such_function", "os:sep", "not a name"])
def test_an_oauth_callback_that_cannot_be_imported_is_named(reference):
    with pytest.raises(tailbox.SetupError, match=f"TAILBOX_KAFKA_OAUTH_CB .*{reference}"):
        Brokers(Settings({"TAILBOX_KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:1", "TAILBOX_KAFKA_OAUTH_CB": reference}))


def test_topics_have_distinct_ids_on_a_broker_that_reports_the_zero_id():
    zero_id, real_id = str(confluent_kafka.Uuid(0, 0)), str(confluent_kafka.Uuid(1, 2))
    assert resolve_topic_id("a", zero_id) != resolve_topic_id("b", zero_id)
    assert resolve_topic_id("a", real_id) == real_id
