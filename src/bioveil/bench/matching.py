"""Secure matching beside stock CrypTen, each in processes of its own, over TCP on loopback.

Q queries, N gallery rows, L template length.
"""

import multiprocessing
import os
import queue
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bioveil._progress import progress
from bioveil.bench.timers import Lines
from bioveil.metrics.measures import Agreement
from bioveil.metrics.search import unit_length
from bioveil.mpc import LocalSession
from bioveil.mpc.client import Cost
from bioveil.mpc.link import Link
from bioveil.mpc.network import connected_pair
from bioveil.mpc.protocols import CLIENT, SERVER, crypten
from bioveil.protection import PolyProtect

_THRESHOLD = 0.5
# For each mode, the lines to measure: queries a batch, and batches.
_PLAN = {"paper": [(1, 3)], "fixed-gallery": [(1, 24), (48, 3)], "decision": [(1, 24)]}
_STOCK_QUERIES = _DELAYED_BATCHES = 3
_DELAY = 0.02  # seconds each way, between client and server


def matching(_: torch.device, rows: int = 85_742, size: int = 512) -> Lines:
    """Always on the CPU. Times and bytes are medians for one query.

    The `online` times are of further queries, for which `decision` has prepared.
    """
    gallery, queries = templates(rows, size, 144)
    exact = gallery.double()
    scores, setup, costs = stock(gallery, queries[:_STOCK_QUERIES])
    agreement = Agreement(exact)
    agreement.add_scores(queries[:_STOCK_QUERIES], scores)
    lines = [_line("stock CrypTen", 1, costs, setup, agreement)]
    for mode in progress(list(_PLAN), "matching"):
        lines += _lines_of(mode, gallery, queries, exact)
    for line in lines:
        line["times faster"] = lines[0]["ms"] / line["ms"]
        line["times faster online"] = lines[0]["ms"] / line["online ms"]
        line["times fewer bytes"] = lines[0]["MB"] / line["MB"]
    return lines


def _lines_of(mode: str, gallery: Tensor, queries: Tensor, exact: Tensor) -> Lines:
    lines = []
    with LocalSession(gallery, mode, _THRESHOLD if mode == "decision" else None) as session:
        for batch, count in _PLAN[mode]:
            batches, agreement = queries[: batch * count].split(batch), Agreement(exact)
            costs = _measure(session, batches, agreement)
            lines.append(_line(mode, batch, costs, session.setup, agreement))
            if mode == "decision":
                lines[-1]["online ms"] = _online_ms(session, batches, exact)
        delay(session._server, _DELAY)
        for line in lines:
            batches = queries.split(line["batch"])[:_DELAYED_BATCHES]
            line["online ms at 20 ms"] = _online_ms(session, batches, exact)
    return lines


def _online_ms(session: LocalSession, batches: tuple[Tensor, ...], exact: Tensor) -> float:
    costs = _measure(session, batches, Agreement(exact), prepared=session.mode == "decision")
    return 1000 * statistics.median(cost.seconds for cost in costs) / len(batches[0])


def delay(link: Link, seconds: float) -> None:
    """From now on a relay holds back all that `link` carries, each way, and limits no rate."""
    far, (link.connection, near) = link.connection, connected_pair()
    for end in far, near, link.connection:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setblocking(end is not link.connection)

    def take(source: socket.socket, held: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                held.put((time.perf_counter() + seconds, data))
        held.put((0, b""))

    def give(target: socket.socket, held: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with target, suppress(OSError):
            for due, data in iter(held.get, (0, b"")):
                time.sleep(max(0, due - time.perf_counter()))
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    for source, target in (near, far), (far, near):
        held = queue.SimpleQueue[tuple[float, bytes]]()
        for work, end in (take, source), (give, target):
            threading.Thread(target=work, args=(end, held), daemon=True).start()


def templates(rows: int, size: int, count: int) -> tuple[Tensor, Tensor]:
    """A protected gallery, and `count` queries under their mates' keys.

    Every other mate has the largest C there is, and some of those an embedding with all its
    length in one element. Those give the largest values that PolyProtect can.
    """
    generator, protection = torch.Generator().manual_seed(0), PolyProtect()
    embeddings = torch.randn(rows, size, generator=generator)
    keys = protection.draw_keys(rows, random.Random(0))
    mates = torch.randperm(rows, generator=generator)[torch.arange(count) % rows]
    keys[mates[::2], 0] = torch.arange(100, 95, -1) * keys[mates[::2], 0].sign()
    embeddings[mates[::4], mates[::4] % size] = 1e4
    noise = torch.linspace(0.5, 3, count)[:, None] * torch.randn(count, size, generator=generator)
    queries = protection.protect(embeddings[mates] + noise, keys[mates])
    return protection.protect(embeddings, keys), queries


def stock(gallery: Tensor, queries: Tensor) -> tuple[Tensor, Cost, list[Cost]]:
    """CrypTen as its tutorials use it, on unit vectors: the scores, the set-up, each query."""
    inputs = unit_length(gallery).numpy(), unit_length(queries).numpy()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        shapes = gallery.shape, queries.shape
        parties = [
            pool.submit(_stock_party, rank, Path(folder), inputs[rank], *shapes)
            for rank in (SERVER, CLIENT)
        ]
        scores, setup, costs = [party.result() for party in parties][CLIENT]
    return torch.from_numpy(scores), setup, costs


def start_stock_crypten(rank: int, folder: Path) -> None:
    """Take this process's default process group, with CrypTen's default provider."""
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE="2",
        RENDEZVOUS=f"file://{folder / 'rendezvous'}",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    crypten.init()
    crypten.cfg.communicator.verbose = True  # or it counts nothing


def _stock_party(
    rank: int, folder: Path, held: Any, gallery_shape: torch.Size, queries_shape: torch.Size
) -> tuple[Any, Cost, list[Cost]]:
    start_stock_crypten(rank, folder)
    communicator = crypten.communicator.get()
    gallery = torch.from_numpy(held) if rank == SERVER else torch.zeros(gallery_shape)
    queries = torch.from_numpy(held) if rank == CLIENT else torch.zeros(queries_shape)

    def start() -> float:
        communicator.barrier()
        communicator.reset_communication_stats()
        return time.perf_counter()

    def since(began: float) -> Cost:
        return Cost(time.perf_counter() - began, communicator.comm_rounds, communicator.comm_bytes)

    began = start()
    encrypted = crypten.cryptensor(gallery, src=SERVER)
    setup, scores, costs = since(began), [], []
    for query in queries:
        began = start()
        product = encrypted.matmul(crypten.cryptensor(query, src=CLIENT))
        scores.append(product.get_plain_text(dst=CLIENT))
        costs.append(since(began))
    crypten.uninit()
    return torch.stack(scores).numpy() if rank == CLIENT else None, setup, costs


def _measure(
    session: LocalSession, batches: tuple[Tensor, ...], agreement: Agreement, prepared: bool = False
) -> list[Cost]:
    ask = session.decisions if session.mode == "decision" else session.scores
    costs, answers = [], []
    for batch in batches:
        if prepared:
            session.prepare(len(batch))
        session.online = Cost()
        answers.append(ask(batch))
        costs.append(session.online)
    if session.mode == "decision":
        agreement.add_decisions(torch.cat(batches), torch.cat(answers), _THRESHOLD)
    else:
        agreement.add_scores(torch.cat(batches), torch.cat(answers))
    return costs


def _line(
    mode: str, batch: int, costs: list[Cost], setup: Cost, agreement: Agreement
) -> dict[str, Any]:
    def a_query(field: str) -> float:
        return float(statistics.median(getattr(cost, field) for cost in costs) / batch)

    return {
        "mode": mode,
        "batch": batch,
        "queries": batch * len(costs),
        "ms": 1000 * a_query("seconds"),
        "online ms": 1000 * a_query("seconds"),
        "online ms at 20 ms": None,
        "MB": a_query("bytes") / 1e6,
        "rounds": costs[-1].rounds,
        "dealer ms": 1000 * a_query("dealer_seconds"),
        "dealer MB": a_query("dealer_bytes") / 1e6,
        "set-up s": setup.seconds,
        "set-up MB": setup.bytes / 1e6,
        "largest error": agreement.largest_error,
        "rank 1 agrees %": agreement.percent,
    }
