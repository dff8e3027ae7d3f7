"""Secure matching beside stock CrypTen, each in processes of its own, over TCP on loopback."""

import multiprocessing
import os
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bioveil._progress import progress
from bioveil.bench.timers import Lines
from bioveil.metrics.search import Agreement, unit_length
from bioveil.mpc import LocalSession
from bioveil.mpc.client import Cost
from bioveil.mpc.link import Link
from bioveil.mpc.network import connected_pair
from bioveil.mpc.protocols import CLIENT, SERVER, crypten
from bioveil.protection import PolyProtect

_THRESHOLD = 0.5
# The lines to measure: the mode, queries a batch, and batches.
_PLAN = ("paper", 1, 3), ("fixed-gallery", 1, 24), ("fixed-gallery", 48, 3), ("decision", 1, 24)
_STOCK_QUERIES = _DELAYED_BATCHES = 3
_DELAY = 0.02  # seconds each way, between client and server


def matching(_device: torch.device, rows: int = 85_742, size: int = 512) -> Lines:
    """Always on the CPU. Times and bytes are medians for one query.

    The `online` times are of further queries, for which `decision` has prepared.
    """
    gallery, queries = templates(rows, size, 144)
    asked = queries[:_STOCK_QUERIES]
    lines = [_line("stock CrypTen", gallery, asked, *stock(gallery, asked))]
    for mode, batch, count in progress(_PLAN, "matching"):
        asked, decides = queries[: batch * count], mode == "decision"
        batches = asked.split(batch)
        with LocalSession(gallery, mode, _THRESHOLD if decides else None) as session:
            lines.append(_line(mode, gallery, asked, *_measure(session, batches), session.setup))
            if decides:
                _, costs = _measure(session, batches, prepared=True)
                lines[-1]["online ms"] = 1000 * _median(costs, "seconds", batch)
            delay(session._server, _DELAY)
            _, costs = _measure(session, batches[:_DELAYED_BATCHES], prepared=decides)
            lines[-1]["online ms at 20 ms"] = 1000 * _median(costs, "seconds", batch)
    for line in lines:
        line["times faster"] = lines[0]["ms"] / line["ms"]
        line["times faster online"] = lines[0]["ms"] / line["online ms"]
        line["times fewer bytes"] = lines[0]["MB"] / line["MB"]
    return lines


def delay(link: Link, seconds: float) -> None:
    """From now on a relay holds back all that `link` carries, each way, and limits no rate."""
    far, (link.connection, near) = link.connection, connected_pair()
    for end in far, near, link.connection:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setblocking(end is not link.connection)

    def deliver(target: socket.socket, data: bytes, due: float) -> None:
        time.sleep(max(0, due - time.perf_counter()))
        target.sendall(data)

    def relay(source: socket.socket, target: socket.socket) -> None:
        with target, suppress(OSError), ThreadPoolExecutor(1) as in_order:
            while data := source.recv(1 << 20):
                in_order.submit(deliver, target, data, time.perf_counter() + seconds)
            in_order.submit(target.shutdown, socket.SHUT_RDWR)

    for ends in (near, far), (far, near):
        threading.Thread(target=relay, args=ends, daemon=True).start()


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


def stock(gallery: Tensor, queries: Tensor) -> tuple[Tensor, list[Cost], Cost]:
    """CrypTen as its tutorials use it, on unit vectors: the scores, each query, and the set-up."""
    inputs = unit_length(gallery).numpy(), unit_length(queries).numpy()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        party = partial(_stock_party, Path(folder), *inputs)
        _, (scores, costs) = pool.map(party, [SERVER, CLIENT])
    return torch.from_numpy(scores), costs[1:], costs[0]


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


def _stock_party(folder: Path, gallery: Any, queries: Any, rank: int) -> tuple[Any, list[Cost]]:
    """Of each input, CrypTen takes the values from its `src` and from the other only the shape."""
    start_stock_crypten(rank, folder)
    link, scores, costs = crypten.communicator.get(), [], []

    @contextmanager
    def measured() -> Iterator[None]:
        link.barrier()
        link.reset_communication_stats()
        start = time.perf_counter()
        yield
        costs.append(Cost(time.perf_counter() - start, link.comm_rounds, link.comm_bytes))

    with measured():
        encrypted = crypten.cryptensor(torch.from_numpy(gallery), src=SERVER)
    for query in torch.from_numpy(queries):
        with measured():
            product = encrypted.matmul(crypten.cryptensor(query, src=CLIENT))
            scores.append(product.get_plain_text(dst=CLIENT))
    crypten.uninit()
    return torch.stack(scores).numpy() if rank == CLIENT else None, costs


def _measure(
    session: LocalSession, batches: tuple[Tensor, ...], prepared: bool = False
) -> tuple[Tensor, list[Cost]]:
    ask = session.decisions if session.mode == "decision" else session.scores
    answers, costs = [], []
    for batch in batches:
        if prepared:
            session.prepare(len(batch))
        session.online = Cost()
        answers.append(ask(batch))
        costs.append(session.online)
    return torch.cat(answers), costs


def _median(costs: list[Cost], field: str, batch: int) -> float:
    return float(statistics.median(getattr(cost, field) for cost in costs) / batch)


def _line(
    mode: str, gallery: Tensor, queries: Tensor, answers: Tensor, costs: list[Cost], setup: Cost
) -> dict[str, Any]:
    agreement, batch = Agreement(gallery), len(queries) // len(costs)
    if mode == "decision":
        agreement.add_decisions(queries, answers, _THRESHOLD)
    else:
        agreement.add_scores(queries, answers)
    a_query = partial(_median, costs, batch=batch)
    return {
        "mode": mode,
        "batch": batch,
        "queries": len(queries),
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
