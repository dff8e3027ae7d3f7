"""A slow link on loopback, which can also break."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    """Passes connections on to `port`, at `bits` a second each way, shared between them.

    It cuts any connection whose client has sent more than `cut_after` bytes.
    """

    def __init__(self, port, bits, cut_after=float("inf")):
        self._target, self._bits, self.cut_after = ("127.0.0.1", port), bits, cut_after
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lines = {"up": threading.Lock(), "down": threading.Lock()}

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        while True:
            try:
                client = self._listener.accept()[0]
            except OSError:
                return
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            down = threading.Thread(target=self._pump, args=[server, client, "down"], daemon=True)
            down.start()
            self._pump(client, server, "up")
            down.join()

    def _pump(self, source, target, way):
        passed = 0
        with suppress(OSError):
            while data := source.recv(2**14):
                passed += len(data)
                if way == "up" and passed > self.cut_after:
                    break
                with self._lines[way]:
                    time.sleep(8 * len(data) / self._bits)
                target.sendall(data)
        for end in source, target:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
