"""`bioveil party`: one role of secure matching, or the certificates of all three."""

import argparse
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from bioveil.errors import BioveilError, require_at_least

if TYPE_CHECKING:
    from torch import Tensor

    from bioveil.mpc import Client

_ADDRESSES = {"dealer": "127.0.0.1:7470", "server": "127.0.0.1:7471"}
_SCORES_AT_ONCE = 1 << 24


def add_roles(parser: argparse.ArgumentParser) -> None:
    parser.description = "Start the three roles in any order. By default all end with the client."
    roles = parser.add_subparsers(dest="role", required=True, metavar="ROLE")
    client, server, dealer, certificates = (
        roles.add_parser(role, help=purpose, description=purpose)
        for role, purpose in (
            ("client", "hold the queries, and print their matches as CSV"),
            ("server", "hold the gallery"),
            ("dealer", "supply the masks; it must not collude with either"),
            ("certificates", "make what the three need for mutual TLS; no file is overwritten"),
        )
    )
    client.add_argument(
        "queries",
        nargs="+",
        metavar="FILE",
        help=".npy of shape (templates, length), or a run's .npz; - reads file names from stdin",
    )
    client.add_argument(
        "--top", type=int, default=5, metavar="N", help="rows of scores a query (default: 5)"
    )
    server.add_argument(
        "gallery",
        type=Path,
        metavar="PATH",
        help="a gallery made by `bioveil enroll`; or a file like the client's, or a folder of "
        "them, where a new file is a new enrolment",
    )
    server.add_argument("--keys", type=Path, metavar="FILE", help="as given to `bioveil enroll`")
    server.add_argument(
        "--mode",
        default="decision",
        help="decision (default) reveals the best row; fixed-gallery and paper, every score",
    )
    server.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="the least that decision accepts (default: what 1%% of strangers reach)",
    )
    server.add_argument(
        "--max-queries", type=int, metavar="N", help="a client's an hour (default: 1,000 a day)"
    )
    server.add_argument(
        "--max-clients", type=int, default=16, metavar="N", help="served at once (default: 16)"
    )
    for role, name in (server, "server"), (dealer, "dealer"):
        role.add_argument(
            "--listen", default=_ADDRESSES[name], metavar="HOST:PORT", help="default: %(default)s"
        )
        role.add_argument(
            "--keep-running", action="store_true", help="serve clients until it is stopped"
        )
    add_links(client, "server", "dealer")
    add_links(server, "dealer")
    add_links(dealer)
    certificates.add_argument(
        "folder", type=Path, nargs="?", metavar="DIR", help="default: in your data folder"
    )
    certificates.add_argument(
        "--clients", nargs="+", default=["client"], metavar="NAME", help="default: client"
    )


def add_links(parser: "argparse._ActionsContainer", *peers: str) -> None:
    for peer in peers:
        parser.add_argument(
            f"--{peer}", default=_ADDRESSES[peer], metavar="HOST:PORT", help="default: %(default)s"
        )
    parser.add_argument(
        "--certificate",
        type=Path,
        metavar="FILE",
        help="for mutual TLS. If an address is not loopback, the default is this role's file from "
        "`bioveil party certificates`",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="give up on a party that is absent or silent this long (default: 60)",
    )


def run(options: argparse.Namespace) -> None:
    roles = {"client": _client, "server": _server, "dealer": _dealer, "certificates": _certificates}
    roles[options.role](options)


def _certificates(options: argparse.Namespace) -> None:
    from bioveil.mpc.network import certificate_folder, issue_certificates

    folder = options.folder or certificate_folder()
    made = [path.name for path in issue_certificates(folder, options.clients)]
    print(f"Wrote {', '.join(made)} to {folder}." if made else f"{folder} has them all already.")
    print("Give each party only its own file. authority.pem makes more: keep it from all three.")


def _dealer(options: argparse.Namespace) -> None:
    from bioveil.mpc import dealing, network

    endpoint = network.Endpoint("dealer", [options.listen], options.timeout, options.certificate)
    dealer = dealing.Dealer()
    session = dealer.meet if options.keep_running else None
    with network.Door(endpoint, options.listen, _say, session) as door:
        _say(f"The dealer listens on {door.address}")
        if options.keep_running:
            threading.Event().wait()
        while not dealer.meet(door.next("client or server")):
            pass
    _say("The session has ended.")


def _server(options: argparse.Namespace) -> None:
    from bioveil.mpc import dealing, network, templates
    from bioveil.mpc.link import Link, LinkError, closed_on_error
    from bioveil.mpc.server import Ledger, Server

    require_at_least("--", 1, **{"max-clients": options.max_clients})
    if options.max_queries is not None:
        require_at_least("--", 1, **{"max-queries": options.max_queries})
    addresses = options.listen, options.dealer
    endpoint = network.Endpoint("server", addresses, options.timeout, options.certificate)
    if not is_database(options.gallery):
        source = templates.template_files(options.gallery, _say)
    elif options.mode == "decision":
        from bioveil.deployment.sealed import served

        source = served(options.gallery, options.keys)
    else:
        raise BioveilError("Scores would give an enrolled gallery away. Leave out --mode.")
    ledger = Ledger(options.gallery, options.max_queries)
    server = Server(source, options.mode, options.threshold, ledger, _say)
    places = threading.Semaphore(options.max_clients)

    def serve(client: Link) -> None:
        with closed_on_error(client):
            if not places.acquire(timeout=1):
                raise LinkError(f"All {options.max_clients} places are taken. Ask again later.")
            try:
                answered = server.serve(client, endpoint.dial(options.dealer, "dealer"))
            finally:
                places.release()
        _say(f"The session has ended after {answered:,} queries from {client.name}.")

    session = serve if options.keep_running else None
    with network.Door(endpoint, options.listen, _say, session) as door:
        _say(f"Each client may make {ledger.allowance}.")
        _say(f"The server listens on {door.address}")
        with closing(endpoint.dial(options.dealer, "dealer")) as dealer:
            dealer.send([0] * dealing.TICKET_WORDS)  # no session, but a fault shows at once
        if options.keep_running:
            threading.Event().wait()
        client = door.next("client")
    serve(client)


def is_database(path: Path) -> bool:
    """Whether it is an SQLite file, as an enrolled gallery, its keys and its backups are."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _client(options: argparse.Namespace) -> None:
    from bioveil.mpc import connect, ring
    from bioveil.mpc.templates import read_templates

    require_at_least("--", 1, top=options.top)
    # Read before connecting, so that a wrong name does not cost the others their session.
    named = {name: read_templates(Path(name)) for name in options.queries if name != "-"}

    with connect(options.server, options.dealer, options.timeout, options.certificate) as client:
        for name, queries in named.items():
            ring.check_shape(name, queries.shape, client.length)
        print("query,row" if client.mode == "decision" else "query,rank,row,cosine", flush=True)
        count = 0
        for name in options.queries:
            for queries in _from_standard_input(client) if name == "-" else [named[name]]:
                for part in queries.split(_SCORES_AT_ONCE // client.rows):
                    print("\n".join(_matches(client, part, count, options.top)), flush=True)
                    count += len(part)
    for name, cost in ("Set-up", client.setup), (f"{count:,} queries", client.online):
        _say(f"{name}: {cost.seconds:.2f} s, {cost.rounds:,} rounds, {cost.bytes:,} bytes.")


def _from_standard_input(client: "Client") -> Iterator["Tensor"]:
    from bioveil.mpc.templates import read_templates

    client.prepare()
    for line in filter(str.strip, sys.stdin):
        queries = read_templates(Path(line.rstrip("\r\n")), client.length)
        yield queries
        client.prepare(len(queries))  # while we wait, and for a file like the last


def _matches(client: "Client", queries: "Tensor", first: int, top: int) -> Iterator[str]:
    if client.mode == "decision":
        for query, row in enumerate(client.decisions(queries).tolist(), first):
            yield f"{query},{row if row >= 0 else ''}"
        return
    cosines, rows = client.scores(queries).topk(min(top, client.rows))
    for query, best in enumerate(zip(rows.tolist(), cosines.tolist(), strict=True), first):
        for rank, (row, cosine) in enumerate(zip(*best, strict=True), 1):
            yield f"{query},{rank},{row},{cosine:.6f}"


def _say(text: str) -> None:
    print(f"{text}\n", end="", file=sys.stderr, flush=True)  # one write, since threads share it
