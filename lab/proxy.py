"""A loopback TCP proxy that can cut connections, leave them hanging, or delay them."""

import re
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from tailbox_cli.stack.state import find_free_port


class Proxy:
    def __init__(self, target_port: int, *, delay_seconds: float = 0.0, tls: ssl.SSLContext | None = None) -> None:
        self.target_port = target_port
        self.port = find_free_port()
        self._delay_seconds = delay_seconds
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets: set[socket.socket] = set()
        self._hung_sockets: set[socket.socket] = set()
        self._abandoned_sockets: list[socket.socket] = []
        self.hang_after: re.Pattern[bytes] | None = None  # a connection hangs once it has carried this
        self.rewrite: Callable[[bytes], bytes] | None = None  # applied to each chunk

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        for endpoint in self._abandoned_sockets:
            endpoint.close()

    def cut(self) -> None:
        for endpoint in list(self._sockets):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)

    def hang(self) -> None:
        """The open connections never carry another byte, not even a close. New ones work."""
        self._hung_sockets |= self._sockets

    @property
    def has_hung(self) -> bool:
        return bool(self._hung_sockets)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._connect_client, args=(client,), daemon=True).start()

    def _connect_client(self, client: socket.socket) -> None:
        try:
            if self._tls:
                client = self._tls.wrap_socket(client, server_side=True)
            server = socket.create_connection(("127.0.0.1", self.target_port))
        except OSError:
            client.close()
            return
        for endpoint in (client, server):
            endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(endpoint)
        reverse_thread = threading.Thread(target=self._forward, args=(server, client, self._delay_seconds), daemon=True)
        reverse_thread.start()
        self._forward(client, server, 0)
        reverse_thread.join()
        for endpoint in (client, server):
            if endpoint in self._hung_sockets:
                self._abandoned_sockets.append(endpoint)
            else:
                self._sockets.discard(endpoint)
                endpoint.close()

    def _forward(self, source: socket.socket, target: socket.socket, delay_seconds: float) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if source in self._hung_sockets:
                    return
                if delay_seconds:
                    time.sleep(delay_seconds)
                if last := self.hang_after and self.hang_after.search(data):
                    data = data[: last.end()]
                    self._hung_sockets |= {source, target}
                target.sendall(self.rewrite(data) if self.rewrite else data)
        if source not in self._hung_sockets:
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)
