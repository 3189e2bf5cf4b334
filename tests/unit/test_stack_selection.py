"""How `up` chooses a stack and cleans up after a failure. `docker` is a script, since no engine runs in the tests."""

import os
import subprocess
import sys

import pytest

from tailbox.errors import SetupError, TailboxError
from tailbox_cli.stack import local
from tailbox_cli.stack.state import State

DOCKER_SCRIPT = """#!/bin/sh
case "$*" in
  "compose version") answer=$COMPOSE ;;
  context*) answer=$ENDPOINT ;;
  version*) answer=$ENGINE ;;
  *" up "*) echo "Error response from daemon: toomanyrequests" >&2; exit 1 ;;
  *) [ -n "$ENGINE" ] || { echo "Cannot connect to the Docker daemon" >&2; exit 1; }
     echo "$*" >> "$0.calls"; exit 0 ;;
esac
[ -n "$answer" ] && echo "$answer"
"""
SUITABLE_DOCKER = {
    "COMPOSE": "Docker Compose version v2.23.1",
    "ENDPOINT": "unix:///var/run/docker.sock",
    "ENGINE": "linux 25.0.0",
}
UNSUITABLE_DOCKERS = {
    "Compose is 2.23.0": {"COMPOSE": "Docker Compose version v2.23.0-desktop.1"},
    "Compose is 2.9.0": {"COMPOSE": "Docker Compose version v2.9.0"},
    "plugin is missing": {"COMPOSE": ""},
    "podman-compose": {"COMPOSE": "podman version 5.4.2\npodman-compose version 1.3.0"},
    "engine is 24.0.9": {"ENGINE": "linux 24.0.9"},
    "engine is 5.4.2": {"ENGINE": "linux 5.4.2"},
    "does not answer": {"ENGINE": ""},
    "Linux containers": {"ENGINE": "windows 28.1.1"},
    "on build.example": {"ENDPOINT": "ssh://deploy@build.example"},
    "on docker.example": {"ENDPOINT": "tcp://docker.example:2376"},
}


@pytest.fixture
def install_docker(tmp_path, monkeypatch):
    script = tmp_path / "bin/docker"
    script.parent.mkdir()
    monkeypatch.setenv("PATH", str(script.parent))

    def install(**answers):
        script.write_text(DOCKER_SCRIPT)
        script.chmod(0o755)
        for name, value in (SUITABLE_DOCKER | answers).items():
            monkeypatch.setenv(name, value)

    return install


def save_compose_state(project, **fields):
    (project / ".tailbox").mkdir()
    State("compose", **fields).save(project / ".tailbox")


@pytest.mark.parametrize(
    "answers",
    [
        {},
        {"COMPOSE": "Docker Compose version 5.0.1+ds1", "ENGINE": "linux 29.1.3"},
        {"COMPOSE": "Docker Compose version dev"},
        {"ENDPOINT": "tcp://localhost:2375"},
    ],
)
def test_compose_is_chosen_where_it_can_run(install_docker, tmp_path, answers):
    install_docker(**answers)
    assert local.open_stack(tmp_path / ".tailbox").state.kind == "compose"


def test_the_native_stack_is_chosen_without_docker(install_docker, tmp_path):
    assert local.open_stack(tmp_path / ".tailbox").state.kind == "native"


@pytest.mark.parametrize(("reason", "answers"), UNSUITABLE_DOCKERS.items(), ids=UNSUITABLE_DOCKERS)
def test_the_native_stack_is_chosen_where_compose_cannot_run(install_docker, tmp_path, reason, answers):
    install_docker(**answers)
    messages = []
    assert local.open_stack(tmp_path / ".tailbox", on_progress=messages.append).state.kind == "native"
    assert reason in messages[0]


def test_up_compose_names_the_unmet_requirement_and_saves_no_state(install_docker, tmp_path):
    install_docker(ENGINE="linux 24.0.9")
    with pytest.raises(SetupError, match=r"24\.0\.9.*--native"):
        local.up(tmp_path, "compose", with_connect=True)
    assert State.load(tmp_path / ".tailbox") is None


def test_a_failed_first_start_leaves_no_state(install_docker, tmp_path):
    install_docker()
    with pytest.raises(TailboxError, match="toomanyrequests"):
        local.up(tmp_path, None, with_connect=True)
    assert (tmp_path / "bin/docker.calls").read_text().endswith(" down --volumes\n")
    assert not (tmp_path / ".env").exists()
    assert local.open_stack(tmp_path / ".tailbox", "native").state.kind == "native"


def test_a_failed_later_start_keeps_the_data(install_docker, tmp_path):
    install_docker()
    save_compose_state(tmp_path, env_entries={"TAILBOX_DATABASE_URL": "postgresql://"})
    with pytest.raises(TailboxError, match="toomanyrequests"):
        local.up(tmp_path, None, with_connect=True)
    assert "--volumes" not in (tmp_path / "bin/docker.calls").read_text()
    assert State.load(tmp_path / ".tailbox").kind == "compose"


def test_up_discards_the_state_of_a_first_start_that_was_killed(install_docker, tmp_path):
    install_docker(ENGINE="")
    save_compose_state(tmp_path)
    with pytest.raises(SetupError, match="--native"):
        local.up(tmp_path, "compose", with_connect=True)
    assert State.load(tmp_path / ".tailbox") is None


@pytest.mark.parametrize("is_docker_installed", [True, False])
def test_down_deletes_a_compose_stack_whose_engine_is_gone(install_docker, tmp_path, is_docker_installed):
    if is_docker_installed:
        install_docker(ENGINE="")
    save_compose_state(tmp_path, id="0123456789", env_entries={"TAILBOX_DATABASE_URL": "postgresql://"})
    messages = []
    assert local.down(tmp_path, delete_data=True, on_progress=messages.append)
    assert not (tmp_path / ".tailbox").exists()
    assert "docker compose --project-name tailbox-01234567 down --volumes" in messages[-1]


def test_the_state_file_of_the_first_release_loads(tmp_path):
    (tmp_path / "stack.json").write_text('{"kind":"native","id":"ab","ports":{"postgres":1},"written":{"A":"b"}}')
    assert State.load(tmp_path).env_entries == {"A": "b"}


def test_up_on_windows_points_to_wsl(tmp_path):
    program = """
import os, platform, signal, sys
platform.system = lambda: "Windows"
sys.modules["pwd"] = None
del os.geteuid, signal.SIGKILL, signal.SIGUSR2
from tailbox_cli.main import main
main()
"""
    completed = subprocess.run([sys.executable, "-c", program, "up"], capture_output=True, text=True)
    assert completed.returncode and "wsl --install" in completed.stderr and "Traceback" not in completed.stderr
    assert os.listdir(tmp_path) == []
