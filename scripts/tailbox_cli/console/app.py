"""The routes of the console."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from http import HTTPStatus

import msgspec
import psycopg
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tailbox.errors import SetupError, TailboxError, format_one_line
from tailbox.settings import Settings
from tailbox_cli.console import failures, security, views
from tailbox_cli.console.rendering import Console, Page

_PAGES = frozendict(
    {
        "/": views.show_overview,
        "/failures": failures.show_groups,
        "/failures/events": failures.list_events,
        "/failures/event": failures.show_event,
        "/effects": failures.list_effects,
        "/events": views.search_events,
        "/consumers": views.list_consumers,
        "/activity": views.list_activity,
    }
)
_ACTIONS = frozendict(
    {
        "/failures/retry": failures.retry_events,
        "/failures/discard": failures.discard_events,
        "/effects/resolve": failures.resolve_effect,
    }
)


def _build_page_endpoint(view: Callable[[Page], Response]) -> Callable[[Request], Response]:
    return lambda request: view(Page(request))


def _build_action_endpoint(action: Callable[[Page, FormData], Response]) -> Callable[[Request], Awaitable[Response]]:
    async def run_action(request: Request) -> Response:
        page = Page(request)
        if page.console.read_only:
            raise HTTPException(403, "This console is read-only.")
        await security.require_same_origin_form(request)
        return await run_in_threadpool(action, page, await request.form())

    return run_action


def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = HTTPStatus(error.status_code), error.detail
    else:
        is_bad_input = isinstance(error, SetupError | msgspec.DecodeError | psycopg.DataError)
        status = HTTPStatus.BAD_REQUEST if is_bad_input else HTTPStatus.SERVICE_UNAVAILABLE
        message = format_one_line(error)
    return Page(request).render("error.html", status, title=status.phrase, message=message)


@asynccontextmanager
async def _stop_sampling_at_exit(app: Starlette) -> AsyncIterator[None]:
    yield
    await run_in_threadpool(app.state.console.health.stop)


def create_app(
    settings: Settings | None = None,
    *,
    authenticate: security.Authenticator = security.get_host_application_user,
    allowed_hosts: Collection[str] = security.LOOPBACK_HOSTS,
    read_only: bool = False,
    hide_payloads: bool = False,
) -> Starlette:
    """The console, to be mounted at any path. `settings` defaults to the environment and ./.env.

    `authenticate(request)`, sync or async, returns the user's name or None. Whoever it names may use every action.
    """
    if isinstance(allowed_hosts, str):
        raise SetupError(f"allowed_hosts must be a list of host names, got the string {allowed_hosts!r}.")
    settings = settings or Settings.load()
    _ = settings.name, settings.topic_prefix, settings.consumer_databases  # invalid settings fail here, not in a page
    handled_errors = (HTTPException, TailboxError, psycopg.Error, msgspec.DecodeError)
    app = Starlette(
        routes=[
            *(Route(path, _build_page_endpoint(view)) for path, view in _PAGES.items()),
            *(Route(path, _build_action_endpoint(action), methods=["POST"]) for path, action in _ACTIONS.items()),
            Mount("/static", StaticFiles(packages=[("tailbox_cli.console", "static")])),
        ],
        middleware=[Middleware(security.SecurityMiddleware, authenticate, allowed_hosts, _render_error)],
        exception_handlers=dict.fromkeys(handled_errors, _render_error),
        lifespan=_stop_sampling_at_exit,
    )
    app.state.console = Console(settings, read_only=read_only, hide_payloads=hide_payloads)
    return app
