"""An approximation of FedML (Shao et al., 2024), built from its abstract alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bioveil.errors import BioveilError
from bioveil.federated.algorithm import Algorithm, Upload, average
from bioveil.federated.client import Batch, Client, Message, predict
from bioveil.nn.palm.predictor import supervised


@dataclass
class FedML(Algorithm):
    """Clients keep their models, and exchange unit embeddings of a public set.

    Args:
        instance: The weight of 1 − cos(own embedding, the clients' mean embedding).
        relation: The weight of the mean squared gap between the two cosine matrices of a batch.
    """

    instance: float = 1.0
    relation: float = 1.0
    caveat = "an approximation of FedML"
    keeps_heads = True
    simulation_only = "it needs one public set that all clients share"

    def __post_init__(self) -> None:
        self._require(0, "instance", "relation")

    def start(self, client: Client) -> Message:
        if len(client.images("public")) < 2:
            raise BioveilError("FedML needs a public set. Raise --data.public_palms.")
        return {}

    def receive(self, client: Client, server: Message) -> None:
        """The models stay as they are: the message only enters the loss."""

    def train(self, client: Client, server: Message) -> Message:
        public, consensus = client.images("public"), client.on_device(server.get("public", {}))

        def loss(batch: Batch) -> Tensor:
            entropy = supervised(client.network, batch.inputs, batch.labels)[0]
            if not consensus:
                return entropy
            with torch.autocast(client.device.type, enabled=False):
                drawn = next(client.batches("public"))
            embedded = F.normalize(client.network(drawn.inputs).features)
            agreed = F.normalize(consensus["embeddings"][drawn.indices])
            instance = 1 - (embedded * agreed).sum(1).mean()
            relation = F.mse_loss(embedded @ embedded.T, agreed @ agreed.T)
            return entropy + self.instance * instance + self.relation * relation

        client.descend(loss)
        features = predict(client.network, public, client.device).features
        return {"public": {"embeddings": F.normalize(features)}}

    def aggregate(self, server: Message, uploads: Sequence[Upload], clients: int) -> Message:
        sent = [upload.message["public"] for upload in uploads]
        return {"public": average(sent, [upload.size for upload in uploads])}
