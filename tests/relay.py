"""A TCP relay on loopback, to stand for the network between a site and its coordinator."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target):
        host, port = target.split(":")
        self.target, self.listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.flowing, self.connections = threading.Event(), []
        self.trap = None
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def hold_an_upload(self):
        """Stop all traffic in the middle of the next reply with weights, and wait for that."""
        self.trap = trap = threading.Event()
        assert trap.wait(60), "no upload came"

    def cut(self):
        """Break every connection, with whatever was on its way."""
        connections, self.connections = self.connections, []
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()
        self.flowing.set()

    def _accept(self):
        with suppress(OSError):
            while site := self.listener.accept()[0]:
                threading.Thread(target=self._join, args=[site], daemon=True).start()

    def _join(self, site):
        with site, suppress(OSError), socket.create_connection(self.target) as coordinator:
            for end in (site, coordinator):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections.append(end)
            threading.Thread(target=self._copy, args=[coordinator, site], daemon=True).start()
            self._copy(site, coordinator, is_upload=True)

    def _copy(self, source, sink, is_upload=False):
        with suppress(OSError):
            while block := source.recv(1 << 16):
                if is_upload and len(block) > 4000 and (trap := self.trap):
                    self.trap = None
                    self.flowing.clear()
                    trap.set()
                self.flowing.wait()
                sink.sendall(block)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
