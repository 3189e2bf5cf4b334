"""What long-running commands share: stopping on a signal, and serving probes and metrics."""

import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

lazy import prometheus_client
lazy from prometheus_client.exposition import ThreadingWSGIServer
lazy from prometheus_client.registry import Collector

from tailbox.errors import SetupError


@contextmanager
def stop_on_signals(stopping: threading.Event) -> Iterator[None]:
    def request_stop(*_: object) -> None:
        # From a thread: the interrupted code may be inside stopping.wait(), holding its lock.
        threading.Thread(target=stopping.set).start()

    signal_numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request_stop) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """Probes arrive every few seconds, so they are not logged."""


def parse_listen_address(address: str) -> tuple[str, int]:
    """An address without a host is on loopback."""
    parts = re.fullmatch(r"(?:([^:]*):)?(\d{1,5})", str(address).strip())
    if not parts or int(parts[2]) > 65535:
        raise SetupError(f"Cannot listen on {address!r}. Write PORT or HOST:PORT, as in 0.0.0.0:9464.")
    return parts[1] or "127.0.0.1", int(parts[2])


@contextmanager
def serve_probes(
    address: str, collector: Collector, *, is_live: Callable[[], bool], is_ready: Callable[[], bool]
) -> Iterator[None]:
    """Serve /livez, /readyz and /metrics."""
    host, port = parse_listen_address(address)
    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    metrics = prometheus_client.make_wsgi_app(registry)
    probes = {"/livez": is_live, "/healthz": is_live, "/readyz": is_ready}

    def application(environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return metrics(environ, respond)  # type: ignore[no-any-return]
        status = "404 Not Found" if path not in probes else "200 OK" if probes[path]() else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [status.encode() + b"\n"]

    try:
        server = make_server(host, port, application, ThreadingWSGIServer, _QuietHandler)
    except OSError as error:
        raise SetupError(f"Cannot listen on {address}: {error.strerror}. Choose another address.") from None
    threading.Thread(target=server.serve_forever, name="tailbox-http", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
