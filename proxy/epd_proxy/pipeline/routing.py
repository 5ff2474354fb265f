"""Finds a request's fleet, the name that its encoders know, and the worker that it is bound to."""

from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.fleet.catalog import Catalog
from epd_proxy.fleet.fleets import Fleet, Fleets
from epd_proxy.fleet.rollouts import side_of
from epd_proxy.pipeline.exchange import Exchange, request_id_from
from epd_proxy.pipeline.history import History
from epd_proxy.wire.request import Request
from epd_proxy.wire.stored import is_stored_at


class Router:
    def __init__(self, fleets: Fleets, catalog: Catalog) -> None:
        self._fleets = fleets
        self._catalog = catalog

    async def route(self, exchange: Exchange) -> None:
        request, trace, headers = exchange.request, exchange.trace, exchange.headers
        try:
            fleet = exchange.fleet = self._fleet_for(exchange)
        except ProxyError as error:
            if error.param != "model" or error.status != 404:
                raise
            await self._catalog.refresh(exchange.key_for_workers())  # It may be a new adapter.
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
            request.name_encoder_model(fleet.encoder_model(request.model))
        if fleet.decode.holders:
            self._catalog.keep_fresh(exchange.key_for_workers())
        if request.stored_id is not None:
            self._bind_to_holder(exchange, request.stored_id)

    async def has_misrouted(self, exchange: Exchange) -> bool:
        """After a worker's 404, ask what they all serve. True if the request should start over."""
        request = exchange.request
        if exchange.has_met_404 or exchange.trace.ttft is not None or not request.model:
            return False
        exchange.has_met_404 = True
        await self._catalog.refresh(exchange.key_for_workers(), is_accepted=True)
        fleet = self._fleet_for(exchange)
        return any(request.model in pool.holders for pool in fleet.pools.values()) or (
            fleet.name != exchange.fleet.name
        )

    def _fleet_for(self, exchange: Exchange) -> Fleet:
        request, model, engines = (
            exchange.request,
            exchange.request.model,
            exchange.request.api.engines,
        )
        if request.stored_id is not None:
            name, owner = request.stored_id, exchange.owner()
            fleets = self._fleets.for_model(model, engines) if model else list(self._fleets)
            for fleet in fleets:
                if any(is_stored_at(name, url, owner) for url in fleet.decode.workers):
                    return fleet
            if len(fleets) > 1 and not model:
                raise _not_found()
        if len(sides := self._fleets.for_model(model, engines)) == 1:
            return sides[0]
        key = request.rollout_key(exchange.headers) or hash(exchange.trace.request_id)
        return side_of(sides, key, model, engines, request.has_media_to_encode)

    def _bind_to_holder(self, exchange: Exchange, name: str) -> None:
        workers, owner = exchange.fleet.decode.workers.values(), exchange.owner()
        others = frozenset(w for w in workers if not is_stored_at(name, w.url, owner))
        if len(others) < len(workers):
            exchange.history = History(excluded=others)
        elif owner:
            raise _not_found()
        # Otherwise the client chose the id itself, and the workers are asked in turn.


def _check_one_choice(request: Request) -> None:
    if request.api.is_disaggregated and (field := request.choices_field()):
        cause = f"{request.engine.title}'s prefill pool serves one choice; send a request for each"
        raise bad_request(field, cause)


def _not_found() -> ProxyError:
    return ProxyError(404, "There is no stored response with this id", "response_id")
