"""Fleets and requests as plain values, for the tables of decisions."""

import json

from epd_proxy import load_config
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.pipeline.history import FIRST_ATTEMPT
from epd_proxy.pipeline.plan import RequestJob, best_formats
from epd_proxy.scheduling.events import Answered, Ended, Left, Measured, Started
from epd_proxy.scheduling.jobs import SideCall
from epd_proxy.tenants.directory import Tenant
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Body
from epd_proxy.wire.gauges import Gauges
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix
from epd_proxy.wire.request import JsonRequest
from tests.support import CHAT, chat, image, merged

STAGES = {"e": "encode", "p": "prefill", "d": "decode"}
PAGE = "word " * 4000
ABOUT_THE_PAGE, AGAIN = chat(text=PAGE + "Why?"), chat(text=PAGE + "How?")
SCAN = chat(image(1, 1024))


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
            work = self.scheduler.choose_encoder(worker.engines, "0", prompt.tokens, False, {})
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
        """Has the worker answer this request, which caches the prompt but teaches no speed."""
        prompt = self.request(body).prefix(USUAL_TOKENS)
        self.finish(self.send(worker, prompt, -1, is_stream=False), -0.5)

    def measure(self, worker, now, **gauges):
        (engine,) = worker.engines
        self.scheduler.apply(Measured(engine, Gauges(**gauges), now, now, engine.open))

    def tick(self, now):
        """The requests that leave the queue, each with its plan or error. None is begun."""
        return dict(self.scheduler.tick(now))


def prompt_of(letter, tokens=1000):
    return Prefix([letter * 4 * tokens, "."], "", USUAL_TOKENS)


def name_of(worker):
    return worker.url.removeprefix("http://").removesuffix(":1")


def load(model, state):
    """`state` is like "d1:page d2:9000". A number is the tokens of a prompt that waits there."""
    for name, _, what in (each.partition(":") for each in state.split()):
        worker = getattr(model, name)
        if what in ("page", "scan"):
            model.serve(worker, {"page": ABOUT_THE_PAGE, "scan": SCAN}[what])
        elif what == "slow":
            worker.engines[0].set_lag(2)
        elif what.startswith("others"):
            model.measure(worker, 0, running=worker.load + int(what.removeprefix("others")))
        elif what.isdigit():
            model.send(worker, prompt_of("z", int(what)))
        else:
            worker.proved_unable(what, 0)
    return model


def shown(model, body, history=FIRST_ATTEMPT, now=0, path=CHAT):
    """Every choice of one attempt, in the order in which the driver asks for them."""
    job, scheduler, holds = model.job(body, path, history), model.scheduler, set()

    def step(done):
        job.done, job.may_wait = done, job.may_wait and done != "prefill"
        if (plan := scheduler.choose(job, now)) is None:
            plan = scheduler.queue.waiters[job].plan
            scheduler.apply(Left(job))
            holds.add("hold")
        return plan

    made = first = step("prefill" if history.has_handoff else None)
    if made.work is None:
        made = step("encode")
    workers = [made.work.engine.worker]
    if workers[0].stage == "prefill":
        workers.append(step("prefill").work.engine.worker)
    each = [best_formats(job.request, model.fleet, history, w, now).values() for w in workers]
    formats = [max(both).name.lower() for both in zip(*each, strict=True) if first.encodes]
    bypasses = [f"{stage}:{why}" for stage, why in (made.bypassed or {}).items()]
    return " ".join([*formats, *map(name_of, workers), *bypasses, *holds])
