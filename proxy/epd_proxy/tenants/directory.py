"""The configured tenants, and which of them a key belongs to."""

from collections.abc import Iterator, Mapping

from epd_proxy.config.keys import key_hash, offered_keys, stored_hash
from epd_proxy.config.schema import Config, TenantConfig
from epd_proxy.errors import ProxyError
from epd_proxy.tenants.estimates import Estimates
from epd_proxy.tenants.quotas import Quotas

UNNAMED = ""  # The tenant of `auth.api_keys`, and of everyone where there are no keys.
_OUTPUT_WORK = 2  # An output token counts as this many prompt tokens.
_MEMORY_REQUESTS = 16


def work_of(computed: float, output: float) -> float:
    """A request's work in tokens. `computed` counts media twice: encoded and prefilled."""
    return computed + _OUTPUT_WORK * output


class Tenant:
    """A tenant outlasts a reload, so that its usage is not forgotten."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config = TenantConfig.model_construct()
        self.quotas = Quotas()
        self.is_isolated = False  # Whether its caches are kept apart from other tenants'.
        self.estimates: dict[str, Estimates] = {}  # By fleet.
        # Means of recent requests, which serve as the estimates for a new one.
        self.usual_output = 128.0
        self.usual_work = 1024.0
        self._samples = 0

    def learn(self, output: float, work: float) -> None:
        self._samples = min(self._samples + 1, _MEMORY_REQUESTS)
        self.usual_output += (output - self.usual_output) / self._samples
        self.usual_work += (work - self.usual_work) / self._samples

    def check_model(self, model: str | None) -> None:
        if not self.may_use(model):
            cause = "your key may not use this model" if model else "is required with your key"
            raise ProxyError(403, f"model: {cause}; see /v1/models", "model")

    def may_use(self, model: object) -> bool:
        return not self.config.models or model in self.config.models


class Directory:
    def __init__(self, config: Config) -> None:
        self.unnamed = Tenant(UNNAMED)
        self._by_name: dict[str, Tenant] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        before, self._by_name, self.has_keys = self._by_name, {}, config.has_keys
        self._by_hash = dict.fromkeys(map(stored_hash, config.auth.api_keys), self.unnamed)
        if config.auth.api_keys or not config.tenants:
            self._by_name[UNNAMED] = self.unnamed
        for name, settings in config.tenants.items():
            tenant = self._by_name[name] = before.get(name) or Tenant(name)
            tenant.config = settings
            tenant.quotas.configure(settings)
            self._by_hash |= dict.fromkeys(map(stored_hash, settings.keys), tenant)
        for tenant in self:
            given = tenant.config.isolate_caches
            tenant.is_isolated = config.has_rivals if given is None else given
            known = tenant.estimates
            tenant.estimates = {name: known.get(name) or Estimates() for name in config.fleets}

    @property
    def by_name(self) -> Mapping[str, Tenant]:
        return self._by_name

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._by_name.values())

    def authenticate(self, headers: Mapping[str, str]) -> tuple[Tenant, str]:
        """The tenant, and its key as an Authorization value. Raises 401.

        Hashes are compared, so the time that this takes shows nothing about any key.
        """
        for key in offered_keys(headers):
            if tenant := self._by_hash.get(key_hash(key)):
                return tenant, f"Bearer {key}"
        raise ProxyError(401, "Send a valid API key, as a bearer token or in x-api-key")
