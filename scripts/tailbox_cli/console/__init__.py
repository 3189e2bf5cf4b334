"""The web console: an ASGI application that renders the operations of the CLI."""

lazy from tailbox_cli.console.app import create_app

__all__ = ["create_app"]
