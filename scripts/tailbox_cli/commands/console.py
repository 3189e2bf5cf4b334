"""`tailbox console`."""

import socket
from contextlib import suppress

import click
lazy import uvicorn

from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.terminal import output
lazy from tailbox.clients.service import parse_listen_address
lazy from tailbox_cli.console.app import create_app
lazy from tailbox_cli.console.security import LOOPBACK_HOSTS, TokenAuthenticator


@click.command(short_help="Serve the web console.")
@click.option(
    "--listen", default="127.0.0.1:9466", show_default=True, metavar="[HOST:]PORT", help="Port 0 picks a free one."
)
@click.option("--read-only", is_flag=True, help="Refuse every action.")
@click.option("--hide-payloads", is_flag=True, help="Show no payloads, headers or metadata.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Another name in the console's URL.")
@options.with_pipeline_settings
def console(settings: Settings, listen: str, read_only: bool, hide_payloads: bool, hosts: tuple[str, ...]) -> None:
    """Serve the web console until Ctrl-C, and print its URL with a login token."""
    host, port = parse_listen_address(listen)
    authenticator = TokenAuthenticator(options.get_actor())
    url_host = hosts[0] if hosts else "127.0.0.1" if host == "0.0.0.0" else host
    app = create_app(
        settings,
        authenticate=authenticator,
        allowed_hosts=[*LOOPBACK_HOSTS, url_host, *hosts],
        read_only=read_only,
        hide_payloads=hide_payloads,
    )
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise SetupError(f"Cannot listen on {listen}: {error.strerror}. Choose another address.") from None
    output.print_verbatim(f"Open http://{url_host}:{listener.getsockname()[1]}/?token={authenticator.token}")
    # No access log: it would hold the token, and whatever is searched for.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, server_header=False))
    with listener, suppress(KeyboardInterrupt):
        server.run([listener])


COMMANDS = (console,)
