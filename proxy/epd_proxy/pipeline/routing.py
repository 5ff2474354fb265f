"""Finds a request's fleet, its revision, and the worker that has its stored response."""

from dataclasses import replace
from time import monotonic

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.fleet.catalog import Catalog
from epd_proxy.fleet.failures import WorkerError
from epd_proxy.fleet.fleets import Fleet, Fleets
from epd_proxy.fleet.rollouts import side_of
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.exchange import Exchange, request_id_from
from epd_proxy.pipeline.history import FIRST_ATTEMPT, History, Repair, first_attempt
from epd_proxy.pipeline.revision_choice import choose_revision
from epd_proxy.revisions.survey import WAIT_SECONDS, Survey
from epd_proxy.revisions.surveyor import Surveyor
from epd_proxy.wire.request import Request, StoredRequest
from epd_proxy.wire.stored import is_stored_at

_LOOK_SECONDS = 0.25


class Router:
    def __init__(self, fleets: Fleets, catalog: Catalog, surveyor: Surveyor) -> None:
        self._surveys = surveyor
        self._fleets = fleets
        self.catalog = catalog

    async def route(self, exchange: Exchange) -> None:
        request, trace, headers = exchange.request, exchange.trace, exchange.headers
        try:
            fleet = exchange.fleet = self._fleet_for(exchange)
        except ProxyError as error:
            if error.param != "model" or error.status != 404:
                raise
            await self.catalog.look_up(str(request.model), exchange.key_for_workers())
            fleet = exchange.fleet = self._fleet_for(exchange)
        request.bind(fleet.engine, headers)
        if fleet.prefill and not fleet.engine.decoder_can_prefill:
            _check_one_choice(request)
        if request.own_id and "X-Request-Id" not in exchange.client_headers:
            trace.request_id = request_id_from(request.own_id)  # Our header would override it.
        trace.fleet, headers["X-Request-Id"] = fleet.name, trace.request_id
        if exchange.client_key and (key := exchange.key_for_workers()):
            headers["Authorization"] = key
        if request.content_type:
            headers["Content-Type"] = request.content_type
        if request.media:
            if fleet.encode and request.model and fleet.is_unlisted(request.model):
                await self.catalog.look_up(request.model, exchange.key_for_workers())
            request.name_encoder_model(fleet.encoder_model(request.model))
        if fleet.decode.listed_by:
            self.catalog.keep_fresh(exchange.key_for_workers())
        if request.stored_id is not None:
            self._bind_to_stored(exchange)

    def has_revision(self, exchange: Exchange) -> bool:
        """Gives the request its revision in the usual case. If False, call `choose_revision`."""
        if (survey := self._survey(exchange)) is None:
            return True
        survey.is_used = True
        if survey.whole is None or exchange.history is not FIRST_ATTEMPT:
            return False
        exchange.history = first_attempt(survey.whole)
        return True

    async def choose_revision(self, exchange: Exchange) -> bool:
        """Returns whether the request's revision has changed, so that it must start over."""
        if (survey := self._survey(exchange)) is None:
            return False
        request, history, began_at = exchange.request, exchange.history, monotonic()
        survey.start_probes(is_urgent=True)
        while True:
            # Workers that keep coming and going must not keep the request waiting for ever.
            may_wait = (now := monotonic()) - began_at < WAIT_SECONDS
            if revision := choose_revision(request, exchange.fleet, survey, history, now, may_wait):
                break
            await survey.changed(_LOOK_SECONDS)
        exchange.trace.add_time("queue", began_at)
        if revision is history.revision:
            return False
        exchange.history = replace(
            history, revision=revision, kept={}, has_handoff=False, repair=Repair.NONE
        )
        return True

    async def await_decoder(self, exchange: Exchange) -> None:
        """Waits for the probes of decoders that may turn out to be of the stream's revision."""
        history, fleet = exchange.history, exchange.fleet
        if history.revision is None or (surveys := self._surveys.surveys.get(fleet.name)) is None:
            return
        survey, give_up_at = surveys[None], monotonic() + WAIT_SECONDS
        survey.start_probes()
        while (now := monotonic()) < give_up_at:
            others = set(fleet.decode.up) - history.failed
            if others & history.revision.workers or not any(
                survey.is_awaited(w, now) for w in others
            ):
                return
            await survey.changed(_LOOK_SECONDS)

    def _survey(self, exchange: Exchange) -> Survey | None:
        """The survey that applies, or None if the request involves only one worker."""
        request, fleet = exchange.request, exchange.fleet
        surveys = self._surveys.surveys.get(fleet.name)
        if surveys is None or not request.api.is_disaggregated:
            return None
        if not request.media:
            may_move = request.is_stream and fleet.config.resume_streams
            return surveys[None] if fleet.prefill or may_move else None
        model = request.encoder_fields.get("model")
        if fleet.encode and model in fleet.encode.listed_by and fleet.is_encoder_adapter(model):
            return self._surveys.of_adapter(fleet, model)
        return surveys[None]

    async def has_misrouted(self, exchange: Exchange, worker: WorkerState) -> bool:
        """After a worker's 404, ask what they all serve. True if the request should start over."""
        request = exchange.request
        if exchange.trace.ttft is not None or not request.model:
            return False
        # The worker was tried in case it loads the adapter on demand, and it does not.
        is_news = _note_refusal(exchange, worker)
        if exchange.has_met_404:
            return is_news
        exchange.has_met_404 = True
        await self.catalog.refresh(exchange.key_for_workers(), is_accepted=True)
        _note_refusal(exchange, worker)
        if worker.stage == "encode" and exchange.fleet.is_unlisted(request.model):
            await self.catalog.look_up(request.model, exchange.key_for_workers())
        fleet = self._fleet_for(exchange)
        return any(request.model in pool.listed_by for pool in fleet.pools.values()) or (
            fleet.name != exchange.fleet.name
        )

    def change_sides(self, exchange: Exchange, error: ProxyError) -> bool:
        """Moves a failed request to another fleet of the rollout. Returns whether there is one."""
        request, trace = exchange.request, exchange.trace
        # Even a 400 may be the fleet's own fault, as from too low a --max-model-len.
        is_the_sides = isinstance(error, WorkerError) or error.status >= 500
        if trace.ttft is not None or error.is_final or not is_the_sides:
            return False
        if request.stored_id is not None or exchange.fleet.config.weight is None:
            return False
        left, engines = (*exchange.left_fleets, exchange.fleet.name), request.api.engines
        if not any(
            side.name not in left and side.config.weight and side.can_serve
            for side in self._fleets.for_model(request.model, engines)
            if side.config.engine in engines
        ):
            return False
        # A request that kills workers must not get a fresh start on the other fleet.
        exchange.left_fleets, exchange.history = left, History(deaths=exchange.history.deaths)
        trace.retries += 1
        return True

    def _fleet_for(self, exchange: Exchange) -> Fleet:
        request = exchange.request
        model, engines = request.model, request.api.engines
        if request.stored_id is not None:
            fleets = self._fleets.for_model(model, engines) if model else list(self._fleets)
            for fleet in fleets:
                if _storing_worker(exchange, fleet):
                    return fleet
            if len(fleets) > 1 and not model:
                raise _not_found()
        if len(sides := self._fleets.for_model(model, engines)) == 1:
            return sides[0]
        sides = [side for side in sides if side.name not in exchange.left_fleets] or sides
        key = request.rollout_key(exchange.headers) or hash(exchange.trace.request_id)
        return side_of(sides, key, model, engines, request.has_media_to_encode)

    def _bind_to_stored(self, exchange: Exchange) -> None:
        if (stored_on := _storing_worker(exchange, exchange.fleet)) is None:
            if exchange.config.has_keys:
                raise _not_found()
            # Otherwise the client chose the id itself, and the workers are asked in turn.
        elif isinstance(exchange.request, StoredRequest):
            exchange.history = History(stored_on=stored_on)
        else:  # A new turn is new work, which a draining worker does not take.
            others = set(exchange.fleet.decode.workers.values()) - {stored_on}
            exchange.history = History(excluded=frozenset(others))


def _note_refusal(exchange: Exchange, worker: WorkerState) -> bool:
    model, now = exchange.request.model or "", monotonic()
    listed_by = exchange.fleet.pools[worker.stage].listed_by.get(model)
    if not listed_by or worker in listed_by or exchange.request.stored_id:
        return False
    if worker.lacks_model(model, now):
        return False
    worker.refused_model(model, now)
    return True


def _storing_worker(exchange: Exchange, fleet: Fleet) -> WorkerState | None:
    name, owners = str(exchange.request.stored_id), exchange.owners()
    workers = [*fleet.decode.workers.values()]
    if isinstance(exchange.request, StoredRequest):
        workers += fleet.decode.departures
    return next((w for w in workers if any(is_stored_at(name, w.url, o) for o in owners)), None)


def _check_one_choice(request: Request) -> None:
    if request.api.is_disaggregated and (field := request.choices_field()):
        cause = f"{request.engine.title}'s prefill pool serves one choice; send a request for each"
        raise bad_request(field, cause)


def _not_found() -> ProxyError:
    return ProxyError(404, "There is no stored response with this id", "response_id")
