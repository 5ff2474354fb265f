"""Fleets and requests as plain values, for the tables of decisions."""

import json

from epd_proxy import load_config
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.policies.least_work import Demand
from epd_proxy.fleet.work.rank import Work
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Body
from epd_proxy.wire.prefix import USUAL_TOKENS
from epd_proxy.wire.request import JsonRequest
from tests.support import CHAT, merged

STAGES = {"e": "encode", "p": "prefill", "d": "decode"}


class Model:
    """`layout` names the workers, as in "e1 d1 d2". Each is then an attribute."""

    def __init__(self, layout, **fleet):
        pools = {}
        for name in layout.split():
            pools.setdefault(STAGES[name[0]], {"workers": []})["workers"].append(f"http://{name}:1")
        self.config, fleets = load_config({"fleets": {"f": merged(pools, fleet)}}), Fleets()
        fleets.configure(self.config)
        (self.fleet,) = fleets
        vars(self).update({name_of(worker): worker for worker in fleets.workers()})

    def named(self, names):
        return frozenset(getattr(self, name) for name in names.split())

    def request(self, body, path=CHAT):
        request = JsonRequest(
            APIS[path], Body(json.dumps(body).encode(), self.config.limits), self.config
        )
        request.bind(self.fleet.engine, {})
        request.name_media("f", "", "")
        return request

    def demand(self, request):
        ttft = self.fleet.config.objective.ttft
        return Demand(request, request.prefix(USUAL_TOKENS), ttft=ttft, due=ttft or 0)

    def serve(self, worker, body):
        """The worker has answered this request, and is idle again."""
        work = Work(worker.ranks[0], self.fleet.pools[worker.stage].rates, 0, 0, -1)
        work.reads(self.request(body).prefix(USUAL_TOKENS), 0)
        work.is_watched = False
        work.answered(-0.5)
        work.end()


def name_of(worker):
    return worker.url.removeprefix("http://").removesuffix(":1")
