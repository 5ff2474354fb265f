"""A whole simulated deployment, as an async context manager."""

from collections.abc import Collection
from typing import Self

from .job import Json
from .options import FORMS, Role, Settings, Timing
from .store import Store
from .worker import SimulatedWorker


class SimulatedFleet:
    """Workers that share one store, and a plain server that gives the reference answer."""

    def __init__(
        self,
        encoders: int = 1,
        prefills: int = 0,
        decoders: int = 1,
        model: str = Settings.model,
        connector: str = Settings.connector,
        metadata: bool = True,
        forms: Collection[str] = FORMS,
        api_key: str | None = None,
        dp_size: int = 1,
        timing: Timing | None = None,
        max_model_len: int = Settings.max_model_len,
        max_items: int | None = None,
        grpc: bool = False,
        engine: str = Settings.engine,
        kv_connector: str = Settings.kv_connector,
        decoders_load_embeddings: bool = False,
        takes_precomputed: bool = False,
        noise: float = 0.0,
        takes_prompt_ids: bool = False,
    ) -> None:
        self._settings = settings = Settings(
            model=model,
            connector=connector,
            metadata=metadata,
            forms=forms,
            api_key=api_key,
            dp_size=dp_size,
            timing=timing or Timing(),
            max_model_len=max_model_len,
            max_items=max_items,
            grpc=grpc,
            engine=engine,
            kv_connector=kv_connector,
            decoders_load_embeddings=decoders_load_embeddings,
            takes_precomputed=takes_precomputed,
            noise=noise,
            takes_prompt_ids=takes_prompt_ids,
        )
        self.store = Store()

        def pool(role: Role, size: int) -> list[SimulatedWorker]:
            return [SimulatedWorker(role, settings, self.store) for _ in range(size)]

        has_encoders = engine == "vllm" or connector == "encoder_handoff"
        self.encoders = pool("encode", encoders if has_encoders else 0)
        self.prefills = pool("prefill", prefills)
        self.decoders = pool("decode" if prefills else "prefill_decode", decoders)
        self.plain = SimulatedWorker("plain", settings, self.store)
        self._workers = [*self.encoders, *self.prefills, *self.decoders, self.plain]

    async def __aenter__(self) -> Self:
        try:
            for worker in self._workers:
                await worker.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self._workers:
            await worker.stop()

    def config(self) -> Json:
        """A proxy configuration for this fleet."""
        pools = {"encode": self.encoders, "prefill": self.prefills, "decode": self.decoders}
        fleet: Json = {
            name: {"workers": [worker.config() for worker in workers]}
            for name, workers in pools.items()
            if workers
        }
        if self._settings.engine != Settings.engine:
            fleet["engine"] = self._settings.engine
        if self._settings.kv_connector == "mooncake":  # The proxy's `nixl` drives NIXL push too.
            fleet["kv_connector"] = "mooncake"
        return {"fleets": {"sim": fleet}}

    def stranded(self) -> int:
        """Counts the KV leases and Mooncake pushes not yet claimed, cancelled or expired."""
        return self.store.stranded()
