"""SGLang's hand-off: both servers get the whole request, and pair up by a bootstrap room."""

import secrets
from collections.abc import Callable

from epd_proxy.connectors.base import KvConnector, Pairing
from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.leases import Target
from epd_proxy.wire.request import Output


class Bootstrap(KvConnector):
    async def pair(self, prefiller: Target, call: Callable[[Target], Call], name: str) -> Pairing:
        worker = prefiller.worker
        fields = {
            "bootstrap_host": worker.endpoints[""].origin.host,
            "bootstrap_port": worker.config.bootstrap_port,
            # A batch counts upward from its room, so the number stays well below 2**63.
            "bootstrap_room": secrets.randbits(62),
        }
        return Pairing(Output.AS_ASKED, fields, fields)


CONNECTOR = Bootstrap
