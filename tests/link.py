"""A loopback TCP link that can be cut or frozen, to put between a client and its service."""

import math
import socket
import threading
from contextlib import suppress


class Link:
    def __init__(self, target):
        self.allowance = math.inf
        """Bytes that may still pass towards the client. Then `exhausted` is called before any more do."""
        self.exhausted = self.cut
        self.flowing = threading.Event()
        self.flowing.set()
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._lock = [], threading.Lock()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [near, far]
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for arguments in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, counted):
        with suppress(OSError):
            while data := source.recv(65536):
                with self._lock:
                    self.allowance -= len(data) * counted
                    if self.allowance < 0:
                        self.allowance = math.inf
                        self.exhausted()
                self.flowing.wait()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """End the connections there are. New ones are still accepted."""
        while self._sockets:
            with self._sockets.pop() as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        self.flowing.set()
