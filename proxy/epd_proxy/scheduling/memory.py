"""What a scheduler has learned of its workers, packed for a process that is starting."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from epd_proxy.config.schema import Stage
from epd_proxy.scheduling.costs import Learned
from epd_proxy.scheduling.engines import EnginePool
from epd_proxy.scheduling.prefixes import Amount, PrefixIndex

_Limit = Annotated[int, Meta(ge=1)]


class _OfEngine(Struct):
    pieces: dict[int, Amount]  # Tokens by block hash, oldest use first. The name is on the bus.
    cache_tokens: Amount
    intake: Amount
    limit: _Limit | None


class _OfPool(Struct):
    costs: Learned
    limit: _Limit
    cache_tokens: Amount
    engines: dict[int, _OfEngine]


Memory = dict[Stage, _OfPool]


def memory_of(pools: Mapping[Stage, EnginePool]) -> Memory:
    return {
        stage: _OfPool(
            pool.costs.learned(),
            pool.limit,
            pool.cache_tokens,
            {
                e.name: _OfEngine(_in_order(e.index), e.cache_tokens, e.intake, e.limit)
                for e in pool.engines
            },
        )
        for stage, pool in pools.items()
    }


def _in_order(index: PrefixIndex) -> dict[int, float]:
    """Copies the blocks, as msgspec ignores an OrderedDict's order. Ints halve the bytes."""
    return {block: round(tokens) for block, tokens in index.blocks.items()}


def recall(pools: Mapping[Stage, EnginePool], memory: Memory) -> None:
    for stage, known in memory.items():
        pool = pools[stage]
        pool.costs.adopt(known.costs)
        pool.limit, pool.cache_tokens = known.limit, known.cache_tokens
        for engine in pool.engines:
            if (own := known.engines.get(engine.name)) is not None:
                engine.index.blocks = OrderedDict(own.pieces)
                engine.index.tokens = sum(own.pieces.values())
                engine.cache_tokens, engine.intake = own.cache_tokens, own.intake
                engine.limit = own.limit
