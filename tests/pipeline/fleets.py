"""Fleets and requests as plain values, for the tables of decisions."""

import json

from epd_proxy import load_config
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.pipeline.history import FIRST_ATTEMPT
from epd_proxy.pipeline.plan import RequestJob
from epd_proxy.scheduling.events import Answered, Ended, Started
from epd_proxy.scheduling.jobs import SideCall
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Body
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix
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
        self.scheduler, self.tenant = self.fleet.scheduler, Tenant("t")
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

    def job(self, body, path=CHAT, history=FIRST_ATTEMPT):
        """A request as the driver gives it to the scheduler. It arrives at time 0."""
        request = self.request(body, path)
        job = RequestJob(request, self.fleet)
        job.history, job.tenant = history, self.tenant
        job.client, job.unencoded = lambda: 0, lambda: request.media
        job.may_wait = request.api.is_disaggregated and not history.attempts
        if self.fleet.needs_estimates:
            job.prompt = request.prefix(USUAL_TOKENS)
        return job

    def send(self, worker, prompt, now=0, is_stream=True):
        """Starts a call on this worker. An encoder is sent a clip of as many tokens."""
        if worker.stage == "encode":
            work = self.scheduler.choose_encoder(worker.engines, "0", prompt.tokens, False)
        else:
            job = SideCall(worker.engines)
            job.prompt, job.is_stream = prompt, is_stream
            work = self.scheduler.choose(job, now).work
        self.scheduler.apply(Started(work, now))
        return work

    def finish(self, work, now):
        self.scheduler.apply(Answered(work, now))
        self.scheduler.apply(Ended(work, now))

    def serve(self, worker, body):
        """The worker has answered this request whole, which teaches no speed, and is idle again."""
        prompt = self.request(body).prefix(USUAL_TOKENS)
        self.finish(self.send(worker, prompt, -1, is_stream=False), -0.5)

    def tick(self, now):
        """The requests that leave the queue, each with its plan or error. None is begun."""
        return dict(self.scheduler.tick(now))


def prompt_of(letter, tokens=1000):
    return Prefix([letter * 4 * tokens, "."], "", USUAL_TOKENS)


def name_of(worker):
    return worker.url.removeprefix("http://").removesuffix(":1")
