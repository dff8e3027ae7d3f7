"""A site's link to the SuperLink, through Flower's own client and its signed requests.

`flower-supernode` would run whatever app the coordinator sends. This never asks for one.
"""

import ssl
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self, cast

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message as Envelope
from flwr.app import RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL as BEAT
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import OBJECT_PUSH_SESSION_TTL_SECONDS
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from bioveil._links import is_loopback, parse_address
from bioveil.errors import BioveilError
from bioveil.federated import extras

MOST_SKEW = 900  # seconds between a site's clock and the coordinator's
_MOST_FAILED_PUSHES = 3


def identified(envelope: Envelope) -> Envelope:
    """Give an envelope its object's ID, as Flower's own senders do. It has no public setter."""
    extras.patch(envelope.metadata, "_message_id", envelope.object_id)
    return envelope


class SuperNode:
    """It outlasts a coordinator that is away for up to `timeout` seconds.

    Args:
        trust: For TLS.
        node: Its number at the last launch, which may have been killed while it was connected.
        connected: Gets each new number.
    """

    def __init__(
        self,
        address: str,
        key: ec.EllipticCurvePrivateKey,
        trust: ssl.SSLContext | None,
        timeout: float,
        node: int,
        connected: Callable[[int], object],
    ) -> None:
        host, port = parse_address(address)
        url = httpx.URL(scheme="https" if trust else "http", host=host, port=port)
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = FleetHttpClient(str(url), interceptors=[signer], verify=False)
        # Flower's would follow redirects, and send loopback through a proxy. A chunk may take as
        # long as the coordinator waits for the next one.
        patience = httpx.Timeout(OBJECT_PUSH_SESSION_TTL_SECONDS, connect=60)
        remote = not is_loopback(address)
        http = httpx.Client(verify=trust or False, timeout=patience, trust_env=remote)
        extras.patch(self._client, "_client", http)
        self._failed_pushes = 0
        self._address, self._timeout, self._connected = address, timeout, connected
        self._public, self._node = public_key_to_bytes(key.public_key()), Node(node_id=node)
        self._active, self._heartbeat = False, HeartbeatSender(self._beat)

    def __enter__(self) -> Self:
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.stop()
        with suppress(httpx.HTTPError):
            self._deactivate()
        self._client.close()

    def receive(self) -> RecordDict:
        """Wait for the next request."""
        began = heard = time.monotonic()
        while True:
            try:
                if not self._active:
                    self._activate()
                request = self._pull()
                if request is not None:
                    return request
                heard = time.monotonic()
            except httpx.HTTPError as error:
                self._active = False  # a coordinator that starts again gives new numbers
                self._explain(error, time.monotonic() - heard)
            time.sleep(min(2, 0.02 + (time.monotonic() - began) / 20))

    def reply(self, content: RecordDict) -> bool:
        """Answer the latest request. If that fails, the site connects anew and is asked again."""
        try:
            with objects.no_object_id_recompute():
                if self._push(identified(Envelope(content, reply_to=self._request))):
                    self._failed_pushes = 0
                    return True
            reason = "the coordinator had stopped waiting for it"
        except httpx.HTTPError as error:
            reason = f"the link failed with {type(error).__name__}"
        self._active = False
        self._failed_pushes += 1
        if self._failed_pushes == _MOST_FAILED_PUSHES:
            raise BioveilError(
                f"{_MOST_FAILED_PUSHES} uploads in a row did not arrive: {reason}. The link must "
                "carry 0.3 Mbit/s, and an update within the coordinator's --deadline. Repeat the "
                "command to go on."
            )
        print(f"An upload did not arrive: {reason}. Connecting again.", file=sys.stderr)
        return False

    def _activate(self) -> None:
        with suppress(httpx.HTTPStatusError):
            self._deactivate()
        asked = fleet.ActivateNodeRequest(public_key=self._public, heartbeat_interval=BEAT)
        try:
            self._node = Node(node_id=self._client.ActivateNode(asked).node_id)
        except httpx.HTTPStatusError as error:
            if error.response.status_code in (502, 503, 504):  # a proxy's, while it is away
                raise
            date = error.response.headers.get("date")
            ahead = time.time() - parsedate_to_datetime(date).timestamp() if date else 0
            if abs(ahead) > MOST_SKEW - 10:
                raise BioveilError(
                    f"This site's clock is {abs(ahead) / 60:.0f} minutes "
                    f"{'ahead of' if ahead > 0 else 'behind'} the coordinator's. Set them to "
                    f"within {MOST_SKEW // 60} minutes of each other."
                ) from error
            raise BioveilError(
                "The coordinator refuses this site. It does not know the site's name or key, or "
                "another process has used that key in the last minute."
            ) from error
        self._active = True
        self._connected(self._node.node_id)

    def _deactivate(self) -> None:
        if self._node.node_id:
            self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self._node.node_id))

    def _beat(self) -> bool:
        if self._active:
            asked = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=BEAT)
            with suppress(httpx.HTTPError):  # `receive` deals with it
                self._client.SendNodeHeartbeat(asked)
        return True

    def _pull(self) -> RecordDict | None:
        pulled = self._client.PullMessages(fleet.PullMessagesRequest(node=self._node))
        if not pulled.messages_list:
            return None
        request, contents = message_from_proto(pulled.messages_list[0]), {}
        route: Any = {"node": self._node, "run_id": request.metadata.run_id}
        for part in objects.iterate_object_tree(pulled.message_object_trees[0]):
            asked = PullObjectRequest(object_id=part.object_id, **route)
            contents[part.object_id] = self._client.PullObject(asked).object_content
        if not all(contents.values()):  # its round has ended meanwhile
            return None
        whole: Any = inflate_object_from_contents(request.metadata.message_id, contents)
        self._request = request
        return cast(RecordDict, whole.content)

    def _push(self, envelope: Envelope) -> bool:
        """Whether the coordinator has stored the message, and every chunk of it."""
        asked = fleet.PushMessagesRequest(
            node=self._node,
            messages_list=[message_to_proto(remove_content_from_message(envelope))],
            message_object_trees=[objects.get_object_tree(envelope)],
        )
        session, parts = self._client.PushMessages(asked), objects.get_all_nested_objects(envelope)
        for missing in session.objects_to_push:
            part = PushObjectRequest(
                node=self._node,
                run_id=envelope.metadata.run_id,
                session_id=session.session_id,
                object_id=missing,
                object_content=parts[missing].deflate(),
            )
            if not self._client.PushObject(part).stored:
                return False
            if part.ByteSize() > 2**20:  # the thread's own beats may not get through a full link
                self._beat()
        return bool(session.objects_to_push)

    def _explain(self, error: httpx.HTTPError, silent: float) -> None:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise BioveilError(
                f"{self._address} does not hold the key of this site's coordinator.crt, or that "
                f"is not valid by this site's clock ({error})."
            ) from error
        if silent > self._timeout:
            raise BioveilError(
                f"No coordinator has answered at {self._address} for {self._timeout:g} seconds "
                f"({error}). Both sides need --keys, or neither. Repeat the command to go on."
            ) from error
