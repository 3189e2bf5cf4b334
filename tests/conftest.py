import os
from contextlib import closing
from pathlib import Path

import pytest

from lab import pipeline as pipelines
from lab.servers import open_temporary_stack, start_postgres
from support import PipelineFixture
from tailbox_cli.stack import local

KIND = os.environ.get("TAILBOX_TEST_STACK", "native")
# Servers in this directory keep running after the tests, so that the next run need not start them.
PERSISTENT_DIRECTORY = os.environ.get("TAILBOX_TEST_STACK_DIRECTORY")

# No test runs long enough to repay the optimising compiler, which would take a third of the suite's CPU.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def pytest_runtest_setup(item):
    if KIND != "native" and item.get_closest_marker("native"):
        pytest.skip("needs the native stack")


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """No test can read the developer's .env or TAILBOX_* variables."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() - pipelines.build_clean_environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def postgres_stack(worker_id):
    """A stack of which only PostgreSQL is known to run."""
    if PERSISTENT_DIRECTORY:
        servers = local.open_stack(Path(PERSISTENT_DIRECTORY, worker_id), KIND)
        start_postgres(servers)
        yield servers
    else:
        with open_temporary_stack(KIND) as servers:
            start_postgres(servers)
            yield servers


@pytest.fixture(scope="session")
def stack(postgres_stack):
    """PostgreSQL, Kafka and Connect."""
    local.boot(postgres_stack)
    return postgres_stack


@pytest.fixture
def pipeline(stack, tmp_path):
    with closing(PipelineFixture(stack, tmp_path)) as fixture:
        yield fixture
        for log in sorted(tmp_path.glob("process-*.log")):
            print(f"--- {log.name}\n{log.read_text()[-4000:]}")
        if KIND == "native":
            print(f"--- connect.log\n{stack.connect.log.read_text()[-2500:]}")
