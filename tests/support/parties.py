"""Run the parties of secure matching where a test can watch them."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from bioveil.bench.matching import start_stock_crypten
from bioveil.mpc import Client
from bioveil.mpc.dealing import Dealer
from bioveil.mpc.link import Link
from bioveil.mpc.network import connected_pair
from bioveil.mpc.protocols import crypten
from bioveil.mpc.server import Server
from bioveil.mpc.templates import template_files


def cosines(queries, gallery):
    queries, gallery = (np.asarray(x, dtype=np.float64) for x in (queries, gallery))
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(gallery, axis=1))
    return queries @ gallery.T / lengths


class Tapped(Link):
    """A link that keeps what it carries."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.given, self.received = [], []

    def _transfer(self, outgoing, incoming):
        self.given += [tensor.clone() for tensor in outgoing]
        super()._transfer(outgoing, incoming)
        self.received += [tensor.clone() for tensor in incoming]


def wires(timeout=60):
    """`wires()[a, b]` is a's end of its TCP connection to b."""
    links = {}
    for a, b in ("client", "server"), ("client", "dealer"), ("server", "dealer"):
        near, far = connected_pair()
        links[a, b], links[b, a] = Tapped(near, b, timeout), Tapped(far, a, timeout)
    return links


def deal(links):
    dealer = Dealer()
    for caller in "client", "server":
        dealer.meet(links["dealer", caller])


@contextmanager
def visit(server, kept=None, claim=""):
    """A client of this `Server`, whose session and dealer are threads. It has their `links`."""
    links = wires()
    with ThreadPoolExecutor(1, "server") as serving, ThreadPoolExecutor(1, "dealer") as dealing:
        served = serving.submit(server.serve, links["server", "client"], links["server", "dealer"])
        dealt = dealing.submit(deal, links)
        with Client(links["client", "server"], links["client", "dealer"], claim, kept) as client:
            client.links = links
            yield client
        served.result(), dealt.result()


@contextmanager
def threaded(gallery, mode="fixed-gallery", threshold=None):
    """A `visit` to a new server, with the `folder` that it enrols from."""
    with TemporaryDirectory() as folder:
        np.save(Path(folder, "first.npy"), gallery)
        with visit(Server(template_files(Path(folder)), mode, threshold)) as client:
            client.folder = Path(folder)
            yield client


@contextmanager
def started():
    """Yields a function that starts `bioveil party ROLE`, on a loopback port that the system picks.

    A server or a dealer has its `address`, and the `option` that names it.
    """
    processes = []

    def party(role, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        listen = [] if role == "client" else ["--listen=0"]
        command = [sys.executable, "-m", "bioveil", "party", role, *listen, *arguments]
        processes.append(process := subprocess.Popen(command, text=True, **pipes))
        if listen:
            process.said = ""
            while "listens on" not in process.said:
                line = process.stderr.readline()
                assert line, process.said
                process.said += line
            process.address = line.split()[-1]
            process.option = f"--{role}={process.address}"
            assert process.address.startswith("127.0.0.1:")
        return process

    try:
        yield party
    finally:
        for process in processes:
            with process:
                process.kill()


def stock_view(gallery, query, seed):
    """All that the gallery's owner draws and receives, with CrypTen as it comes."""
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        inputs = (gallery.numpy(), 0 * query.numpy()), (0 * gallery.numpy(), query.numpy())
        views = [pool.submit(_stock, rank, Path(folder), *inputs[rank], seed) for rank in (0, 1)]
        return [torch.from_numpy(array) for array in views[0].result()]


def _stock(rank, folder, gallery, query, seed):
    torch.manual_seed(seed)
    start_stock_crypten(rank, folder)
    view, communicator = [], crypten.communicator.get()

    def recorded(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            view.extend(x.numpy().copy() for x in (result if type(result) is list else [result]))
            return result

        return call

    torch.randint, communicator.all_reduce = map(recorded, (torch.randint, communicator.all_reduce))
    gallery = crypten.cryptensor(torch.from_numpy(gallery), src=0)
    gallery.matmul(crypten.cryptensor(torch.from_numpy(query), src=1)).get_plain_text(dst=1)
    crypten.uninit()
    return view
