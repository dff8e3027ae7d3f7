"""`crowd.py SERVER DEALER CERTIFICATE FIRST STOP`: clients in a row, each a process of its own.

Client n asks about row n of gallery.npy. Of every ten, two are killed within the query and one
sends garbage. Prints each one's exit status. Forking spares each the import of torch.
"""

import os
import random
import signal
import sys

import numpy as np
import torch

from bioveil.mpc import connect
from bioveil.mpc.link import Link


def visit(number, server, dealer, certificate):
    chance, transfer = random.Random(number), Link._transfer
    with connect(server, dealer, 60, certificate) as client:
        steps = iter(range(chance.randrange(1, 15), -1, -1))

        def failing(link, outgoing, incoming):
            if not next(steps):
                if number % 10 == 9:
                    link.connection.send(chance.randbytes(chance.randrange(1, 2000)))
                os.kill(os.getpid(), signal.SIGKILL)
            transfer(link, outgoing, incoming)

        if number % 10 in (3, 6, 9):
            Link._transfer = failing
        return client.decisions(GALLERY[number][None]).tolist() == [number]


if __name__ == "__main__":
    GALLERY = torch.from_numpy(np.load("gallery.npy"))
    for number in range(*map(int, sys.argv[4:])):
        if not (child := os.fork()):
            os._exit(0 if visit(number, *sys.argv[1:4]) else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
