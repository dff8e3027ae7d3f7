"""Federated algorithms, each behind `Algorithm`."""

from bioveil.federated.algorithm import Algorithm, Networks, Upload
from bioveil.federated.algorithms.adaptpfl import AdaptPFL, FedALA
from bioveil.federated.algorithms.distillation import FedAPEN, FedFed, FedML
from bioveil.federated.algorithms.fedavg import (
    Centralised,
    FedAvg,
    FedPer,
    FedProc,
    FedProx,
    FedRep,
    Local,
    Moon,
    Scaffold,
)
from bioveil.federated.client import Batch, Client, Message

__all__ = [
    "AdaptPFL",
    "Algorithm",
    "Batch",
    "Centralised",
    "Client",
    "FedALA",
    "FedAPEN",
    "FedAvg",
    "FedFed",
    "FedML",
    "FedPer",
    "FedProc",
    "FedProx",
    "FedRep",
    "Local",
    "Message",
    "Moon",
    "Networks",
    "Scaffold",
    "Upload",
]
