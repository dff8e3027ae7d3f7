"""All three parties on one machine: the client here, and the others in a process each."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from torch import Tensor

from bioveil import files
from bioveil.errors import BioveilError
from bioveil.mpc import protocols, ring
from bioveil.mpc.client import Client
from bioveil.mpc.dealing import Dealer
from bioveil.mpc.link import Link, PartyLost
from bioveil.mpc.network import check_timeout, connected_pair
from bioveil.mpc.server import Server
from bioveil.mpc.templates import Enrolled, GalleryFiles

# Not multiprocessing, which would run an unguarded script again and leaves a tracker process.
_CHILD = "from bioveil.mpc.local import _play; _play()"


class LocalSession(Client):
    """A `Client` with a server and a dealer of its own, over TCP on loopback.

    Args:
        gallery: The server's templates, (rows, length).
        mode: `fixed-gallery`, `paper` or `decision`.
        threshold: The least cosine that the mode `decision` accepts. Default: the gallery's own.
        timeout: Seconds of silence after which a party gives up, also between two batches.
    """

    def __init__(
        self,
        gallery: Tensor,
        mode: str = "fixed-gallery",
        threshold: float | None = None,
        timeout: float = 300.0,
    ) -> None:
        protocols.check_mode(mode, threshold)
        check_timeout(timeout)
        gallery = ring.checked("The gallery", gallery)
        if mode == "decision" and threshold is None:
            Enrolled(gallery).calibrated(claimed=False)  # so that a refusal is the caller's
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bioveil-")))
            self._enrolled, self.length = 0, gallery.shape[1]
            self.enrol(gallery)
            to_server, server_to_client = connected_pair()
            to_dealer, dealer_to_client = connected_pair()
            server_to_dealer, dealer_to_server = connected_pair()
            terms = str(self._folder), mode, threshold
            _start(stack, timeout, terms, client=server_to_client, dealer=server_to_dealer)
            _start(stack, timeout, None, client=dealer_to_client, server=dealer_to_server)
            super().__init__(Link(to_server, "server", timeout), Link(to_dealer, "dealer", timeout))
            self._cleanup = stack.pop_all()

    def enrol(self, templates: Tensor) -> None:
        """Give the server more rows. The next batch is matched against them too."""
        if not self._folder.exists():
            raise BioveilError("This session has ended. Start another.")
        templates = ring.checked("The enrolment", templates, self.length)
        ring.check_shape("The gallery", (self._enrolled + len(templates), self.length))
        path = self._folder / f"{self._enrolled:07}.npz"
        files.write_arrays(path, {"embeddings": templates.numpy()})
        self._enrolled += len(templates)

    def close(self) -> None:
        with self._cleanup:
            super().close()


def _start(stack: ExitStack, timeout: float, terms: object, **ends: socket.socket) -> None:
    descriptors = {peer: end.fileno() for peer, end in ends.items()}
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD, json.dumps([descriptors, timeout, terms])],
        stdin=subprocess.DEVNULL,
        pass_fds=list(descriptors.values()),
        start_new_session=True,  # Ctrl-C reaches the client alone, which then ends the others
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    for end in ends.values():
        end.close()


def _play() -> None:
    """A child's life. If the client is killed, the links close and it ends by itself."""
    descriptors, timeout, terms = json.loads(sys.argv[1])
    links = [Link(socket.socket(fileno=fd), peer, timeout) for peer, fd in descriptors.items()]
    with suppress(PartyLost):  # the client reports it
        if terms is None:
            ring.load_kernel()
            dealer = Dealer()
            for link in links:
                dealer.meet(link)
            return
        folder, mode, threshold = terms
        try:
            Server(GalleryFiles(Path(folder)).source(), mode, threshold).serve(*links)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
