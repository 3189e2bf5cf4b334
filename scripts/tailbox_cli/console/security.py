"""Host, credential and CSRF checks, which every request passes before it reaches a view."""

import hashlib
import inspect
import secrets
from collections.abc import Awaitable, Callable, Collection
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

# Returns the name of the request's user, or None to refuse the request.
type Authenticator = Callable[[Request], str | Awaitable[str | None] | None]

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_CSRF_COOKIE = "tailbox_csrf"
_RESPONSE_HEADERS = frozendict(
    {
        "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
)


def _is_equal(secret: str, candidate: object) -> bool:
    return isinstance(candidate, str) and secrets.compare_digest(secret.encode(), candidate.encode(errors="replace"))


def _set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    # Lax, so that a link from a chat or an alert opens without a new login.
    path, is_https = request.scope.get("root_path") or "/", request.url.scheme == "https"
    response.set_cookie(name, value, path=path, secure=is_https, httponly=True, samesite="lax")


def get_host_application_user(request: Request) -> str | None:
    """The user that the host application's AuthenticationMiddleware has authenticated."""
    user = request.scope.get("user")
    return str(user.display_name) if user is not None and user.is_authenticated else None


class TokenAuthenticator:
    """Accepts a generated token: once in the URL, and from then on in a cookie."""

    def __init__(self, user: str) -> None:
        self.token = secrets.token_urlsafe(24)
        self._user = user
        # Browsers share cookies between ports, so two consoles on one host need different names.
        self._cookie_name = "tailbox_" + hashlib.sha256(self.token.encode()).hexdigest()[:8]

    def __call__(self, request: Request) -> str | None:
        if not _is_equal(self.token, request.cookies.get(self._cookie_name)):
            return None
        return f"{self._user} (console, from {request.client.host if request.client else 'a local socket'})"

    def log_in(self, request: Request) -> Response | None:
        """If the URL has the token, a redirect that moves it to the cookie, so that the URL can be shared."""
        if not _is_equal(self.token, request.query_params.get("token")):
            return None
        response = RedirectResponse(request.url.remove_query_params("token"), 303)
        _set_cookie(request, response, self._cookie_name, self.token)
        return response


async def require_same_origin_form(request: Request) -> None:
    """The token is not enough alone: a page on another port of this host can read and set its cookie."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        is_same_origin = fetch_site == "same-origin"
    else:
        is_same_origin = urlsplit(request.headers.get("origin", str(request.url))).netloc == request.url.netloc
    if not is_same_origin or not _is_equal(request.state.csrf_token, (await request.form()).get("csrf_token")):
        raise HTTPException(403, "This form did not come from the console, or has expired. Reload the page.")


class SecurityMiddleware(BaseHTTPMiddleware):
    def __init__(
        self,
        app: ASGIApp,
        authenticate: Authenticator,
        allowed_hosts: Collection[str],
        render_error: Callable[[Request, HTTPException], Response],
    ) -> None:
        super().__init__(app)
        self._authenticate = authenticate
        self._allowed_hosts = {host.lower().strip("[]") for host in allowed_hosts}
        self._render_error = render_error

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        request.state.csrf_token = request.cookies.get(_CSRF_COOKIE) or secrets.token_urlsafe(24)
        try:
            response = await self._respond(request, call_next)
        except HTTPException as error:
            response = self._render_error(request, error)
        if not request.cookies.get(_CSRF_COOKIE):
            _set_cookie(request, response, _CSRF_COOKIE, request.state.csrf_token)
        response.headers.update(_RESPONSE_HEADERS)
        return response

    async def _respond(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        # Otherwise a site could point its own name at this address, and read the pages as their origin.
        if request.url.hostname not in self._allowed_hosts:
            advice = "Pass it as --allow-host, or in allowed_hosts where the console is mounted."
            raise HTTPException(400, f"The host {request.url.hostname} is not allowed. {advice}")
        if request.url.path.startswith(request.scope.get("root_path", "") + "/static/"):
            return await call_next(request)
        if isinstance(self._authenticate, TokenAuthenticator) and (redirect := self._authenticate.log_in(request)):
            return redirect
        user = await run_in_threadpool(self._authenticate, request)
        request.state.user = await user if inspect.isawaitable(user) else user
        if not request.state.user:
            is_standalone = isinstance(self._authenticate, TokenAuthenticator)
            advice = "Open the URL that `tailbox console` printed" if is_standalone else "Sign in to the application"
            raise HTTPException(401, f"{advice}, then open this page again.")
        return await call_next(request)
