"""The local stack, from packages installed outside the checkout."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import psycopg
import pytest
from dotenv import dotenv_values

import tailbox
from lab.pipeline import ROOT, TAILBOX, build_clean_environment
from support import read_code_blocks
from tailbox.errors import TailboxError
from tailbox_cli.stack import downloads, local
from tailbox_cli.stack.compose import ComposeStack
from tailbox_cli.stack.process import Server
from tailbox_cli.stack.state import State

UV = Path(sys.executable).with_name("uv")

pytestmark = pytest.mark.slow


def run_command(*command, expect=0, path="", **options):
    environment = build_clean_environment() | {"PATH": f"{path}{os.pathsep}{os.environ['PATH']}"}
    completed = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert completed.returncode == expect, completed.stdout + completed.stderr
    return completed.stdout


def find_compose_program():
    return next(downloads.install_conda_package("docker-compose").parent.rglob("docker-compose"))


def install_package(directory, source):
    run_command(UV, "venv", "--python", sys.executable, directory)
    run_command(
        UV,
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        directory,
        "--constraints",
        ROOT / "constraints.txt",
        source,
    )
    return directory / "bin"


@pytest.mark.timeout(900)
def test_the_readme_and_the_demo_from_a_wheel_and_from_a_git_url(tmp_path):
    repository, project = tmp_path / "repository", tmp_path / "my project é"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run_command("git", *command, cwd=repository)
    run_command(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, repository)
    from_wheel = install_package(tmp_path / "wheel", next(tmp_path.glob("*.whl")))
    from_git = install_package(tmp_path / "git", f"git+{repository.as_uri()}")
    shutil.copytree(ROOT / "examples", project / "examples")
    for example in read_code_blocks(ROOT / "README.md", "python"):
        (project / example.split()[1]).write_text(example)
    kind = f"--{os.environ.get('TAILBOX_TEST_STACK', 'native')}"
    try:
        run_command(from_wheel / "tailbox", "up", kind, cwd=project)
        settings = dotenv_values(project / ".env")
        assert (project / ".env").stat().st_mode & 0o777 == 0o600
        for pid_file in project.glob(".tailbox/*.pid"):
            server = Server(pid_file.stem, pid_file.parent).process
            assert {c.laddr.ip for c in server.net_connections() if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
            assert settings["TAILBOX_DATABASE_URL"].split(":")[2][:32] not in " ".join(server.cmdline())

        # Stopped, with one of its ports taken by another process, it comes back with its data.
        run_command(from_wheel / "tailbox", "down", cwd=project)
        with socket.create_server(("127.0.0.1", State.load(project / ".tailbox").ports["postgres"])):
            run_command(from_git / "tailbox", "up", cwd=project)
        run_command("bash", "-ec", read_code_blocks(ROOT / "README.md", "sh")[1], cwd=project, path=from_git)
        with psycopg.connect(dotenv_values(project / ".env")["TAILBOX_CONSUMER_DATABASE_URL"]) as connection:
            assert connection.execute("SELECT order_id, total::text FROM shipments").fetchall() == [("17", "149.99")]

        # An event that a handler emits is published from the consumers' database.
        (project / "services.py").write_text(read_code_blocks(ROOT / "docs/services.md", "python")[0])
        run_command("bash", "-ec", read_code_blocks(ROOT / "docs/services.md", "sh")[0], cwd=project, path=from_git)
        with psycopg.connect(dotenv_values(project / ".env")["TAILBOX_CONSUMER_DATABASE_URL"]) as connection:
            claims = "SELECT outcome FROM tailbox.processed_events WHERE consumer = 'notifications'"
            assert connection.execute(claims).fetchall() == [("applied",)]

        output = run_command(from_wheel / "python", "-m", "examples.demo", cwd=project)
        assert "SIGKILL at" in output and "shipments 10,201, distinct 10,201" in output
    finally:
        run_command(from_wheel / "tailbox", "down", "--delete-data", "--yes", cwd=project)
    assert not (project / ".tailbox").exists() and "URL" not in (project / ".env").read_text()


def test_up_without_connect_serves_the_relay(tmp_path):
    try:
        run_command(TAILBOX, "up", "--native", "--no-connect", cwd=tmp_path)
        assert {pid_file.stem for pid_file in tmp_path.glob(".tailbox/*.pid")} == {"postgres", "kafka"}
        settings = dotenv_values(tmp_path / ".env")
        assert "TAILBOX_CONNECT_URL" not in settings
        with psycopg.connect(settings["TAILBOX_DATABASE_URL"]) as connection:
            tailbox.emit(connection, "order", 17, "OrderPlaced", {})
        assert "Published 1 event." in run_command(TAILBOX, "relay", "--until-idle", cwd=tmp_path)
    finally:
        run_command(TAILBOX, "down", "--delete-data", "--yes", cwd=tmp_path)


def test_a_server_that_fails_is_named_with_its_log(tmp_path):
    stack = local.open_stack(tmp_path, "native")
    stack.postgres.initialise("password")
    try:
        stack.postgres.launch(stack.state.claim_port("postgres"), "--wal_level=wrong")
        stack.state.ports["kafka"] = 1
        with pytest.raises(TailboxError, match=r"postgres\.log, which says: .*wal_level"):
            local.wait_until_ready(stack, "postgres")
    finally:
        stack.stop(delete_data=True)


def test_down_leaves_alone_a_process_that_inherited_the_id(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        (tmp_path / "kafka.pid").write_text(f"{unrelated_process.pid} 1000.0")
        assert not Server("kafka", tmp_path).stop() and unrelated_process.poll() is None


def test_the_compose_file_is_valid_pinned_and_on_loopback(tmp_path):
    state = State("compose", ports={"postgres": 1, "kafka": 2, "connect": 3})
    command = [find_compose_program(), "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=ComposeStack(tmp_path, state).build_variables()))[
        "services"
    ]
    for name, service in services.items():
        assert [(p["host_ip"], p["published"]) for p in service["ports"]] == [("127.0.0.1", str(state.ports[name]))]
        assert service["healthcheck"] and service["image"].rpartition(":")[2][0].isdigit()
    logged = {name: value for name, value in services["connect"]["environment"].items() if name.startswith("CONNECT_")}
    assert logged and state.connector_password not in logged.values()


def test_a_bare_docker_compose_up_says_what_to_run(tmp_path):
    command = [find_compose_program(), "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull, "config"]
    completed = subprocess.run(command, env={}, capture_output=True, text=True)
    assert completed.returncode and "run `tailbox up --compose`" in completed.stderr


def test_a_failed_first_native_start_keeps_only_the_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:+NoSuchOption")
    with pytest.raises(TailboxError, match=r"kafka\.log"):
        local.up(tmp_path, "native", with_connect=False)
    assert State.load(tmp_path / ".tailbox") is None
    assert Server("postgres", tmp_path / ".tailbox").process is None
    assert "NoSuchOption" in (tmp_path / ".tailbox/kafka.log").read_text()
