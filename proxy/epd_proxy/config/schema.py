"""Every configuration key, with its default. docs/configuration.md explains them."""

import contextlib
import difflib
import ipaddress
import re
from collections import defaultdict
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)
from pydantic_core import PydanticCustomError
from yarl import URL

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.keys import BLANK_KEY, HASH_PREFIX, is_hash, stored_hash

Stage = Literal["encode", "prefill", "decode"]
STAGES: tuple[Stage, ...] = ("encode", "prefill", "decode")
DNS_PREFIX = "dns+"
MAX_HEADER_BYTES = 64 * 1024  # For cookies and tokens as large as vLLM's server takes.
PolicyName = Literal["least_work", "affinity", "least_loaded", "round_robin"]
# Each name is that of a module in connectors/.
KvConnectorName = Literal["nixl", "mooncake"]


ALWAYS_FORWARDED = ("traceparent", "tracestate", "baggage", "X-Session-ID", "X-Vllm-Priority")
_OWN_HEADERS = re.compile(
    "host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|content-.*|sec-.*|grpc-.*"
    "|accept-encoding|authorization|x-api-key|x-request-id|x-data-parallel-rank"
)


def _worker_url(text: str) -> str:
    text = text.strip().rstrip("/")
    try:
        url = URL(text.removeprefix(DNS_PREFIX))
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable = False
    if not usable or re.search(r"[\s,]", text):
        raise ValueError("expected one URL, like http://host:8000")
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("a worker's URL takes no user, query or fragment; use api_key for a key")
    if text.startswith(f"{DNS_PREFIX}https"):
        raise ValueError("dns+ reaches workers by address, which TLS cannot verify; use dns+http")
    if url.path.endswith("/v1"):
        raise ValueError("leave /v1 out of a worker's URL")
    return text


def _zmq_address(text: str) -> str:
    if not re.fullmatch(r"tcp://\S+:\d{1,5}", text):
        raise ValueError("expected an address like tcp://host:19019")
    return text


def _grpc_address(text: str) -> str:
    if not re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+):\d{1,5}", text):
        raise ValueError("expected host:port, with no scheme")
    return text


def _key(text: str) -> str:
    text = text.strip()  # A secret that is mounted from a file often ends in a line break.
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("a key must be printable ASCII and not empty")
    return text


def _tenant_key(text: str) -> str:
    if (text := _key(text)).lower().startswith(HASH_PREFIX) and not is_hash(text):
        raise ValueError(f"expected {HASH_PREFIX} and 64 hexadecimal digits")
    return text


def _tenant_name(text: object) -> str:
    if not re.fullmatch(r"[\w.@/ -]{1,64}", name := str(text)) or isinstance(text, bool | None):
        raise ValueError("a tenant's name is up to 64 letters, digits, spaces or . _ - @ /")
    return name


def _state_url(text: str) -> str:
    text = re.sub("^valkey", "redis", text.strip())
    try:
        url = URL(text)
        has_database = bool(re.fullmatch(r"/?\d{0,4}", url.path))
        usable = url.scheme in ("redis", "rediss") and url.host and has_database
        usable = usable or text.startswith("unix:///")
    except ValueError:
        usable = None
    if not usable:
        raise ValueError("expected a URL like redis://host:6379, or rediss:// for TLS")
    if not all(re.fullmatch(r"db|username|password|ssl_\w+", key) for key in url.query):
        raise ValueError("the options that it takes are db, username, password and ssl_*")
    return text


def _allowed_host(text: str) -> str:
    text = text.strip().lower().removesuffix(".")
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_network(text.strip("[]"), strict=False))
    if not re.fullmatch(r"\*|(\*\.)?([a-z0-9_-]+\.)*[a-z0-9_-]*[a-z_][a-z0-9_-]*", text):
        raise ValueError("expected a name, *.name, an address or a network, with no scheme or port")
    return text


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+/?", text, re.ASCII):
        raise ValueError("expected * or an origin like https://app.example.com")
    return text.lower().removesuffix("/")


def _path(text: str) -> str:
    if not re.fullmatch(r"/[!-~]*", text):
        raise ValueError("expected a path that starts with /, like /health")
    return text


def _root_path(text: str) -> str:
    if not re.fullmatch(
        r"(/[\w~@-][\w.~@-]*)*", path := f"/{text.strip().strip('/')}".rstrip("/"), re.ASCII
    ):
        raise ValueError("expected a path like /llm")
    return path


def _header(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_.-]+", name := text.strip().lower()):
        raise ValueError("expected a header's name, like x-tenant-id")
    if _OWN_HEADERS.fullmatch(name):
        raise ValueError("the proxy sets this header itself")
    return next((each for each in ALWAYS_FORWARDED if each.lower() == name), name)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _some(value: object) -> object:
    if value in ([], ()):
        raise ValueError("needs at least one entry")
    return _listed(value)


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
SecondsOrOff = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FileName = Annotated[str, Field(pattern=r"^[^\x00]+$")]
Key = Annotated[str, AfterValidator(_key)]
WorkerUrl = Annotated[str, AfterValidator(_worker_url)]
ZmqAddresses = Annotated[
    tuple[Annotated[str, AfterValidator(_zmq_address)], ...], BeforeValidator(_listed)
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = (
                    f"did you mean {close[0]}?"
                    if close
                    else f"expected one of {', '.join(cls.model_fields)}"
                )
                raise PydanticCustomError("unknown_key", f"unknown key; {hint}", {"key": key})
        for key in filter(given.__contains__, ("auth", "api_keys", "tenants")):
            if given[key] is None:
                raise PydanticCustomError("blank_key", BLANK_KEY, {"key": key})
        # `limits:` with nothing under it means the defaults.
        return {key: value for key, value in given.items() if value is not None}


class Listen(Section):
    host: str = "0.0.0.0"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    grpc_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    root_path: Annotated[str, AfterValidator(_root_path)] = ""
    keep_alive: Seconds = 620  # Some load balancers keep an idle connection for 600 s.


class Auth(Section):
    api_keys: Annotated[tuple[Key, ...], BeforeValidator(_listed)] = Field(default=(), repr=False)
    admin_key: Key | None = Field(default=None, repr=False)
    read_key: Key | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _reader_is_no_admin(self) -> Self:
        if self.read_key and stored_hash(self.read_key) == stored_hash(self.admin_key or ""):
            raise ValueError("read_key must differ from admin_key")
        return self


class TenantConfig(Section):
    keys: Annotated[
        tuple[Annotated[str, AfterValidator(_tenant_key)], ...], BeforeValidator(_some)
    ] = Field(repr=False)
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1
    priority: int = 0
    # An empty list is refused, because it could be meant as none or as all.
    models: Annotated[tuple[str, ...], BeforeValidator(_some)] = ()
    max_in_flight: PositiveInt | None = None
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    isolate_caches: bool | None = None  # By default, as soon as there is another tenant.


class State(Section):
    url: Annotated[str, AfterValidator(_state_url)] = Field(repr=False)  # May include a password.


class Tls(Section):
    cert_file: FileName | None = None
    key_file: FileName | None = None  # Not needed if `cert_file` includes the key.
    worker_ca_file: FileName | None = None

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


class Limits(Section):
    max_body_bytes: PositiveInt = 128 * 2**20
    max_grpc_message_bytes: Annotated[int, Field(gt=0, lt=2**31)] = 32 * 2**20
    max_text_bytes: PositiveInt = 16 * 2**20
    max_media_items: NonNegativeInt = 1024
    max_nesting: Annotated[int, Field(ge=8, le=512)] = 128
    max_json_values: PositiveInt = 2_000_000
    max_in_flight: PositiveInt = 4096
    max_queue: NonNegativeInt = 1024
    max_held_bytes: PositiveInt = 2**30

    @model_validator(mode="after")
    def _largest_body_fits(self) -> Self:
        if self.max_held_bytes < self.max_body_bytes:
            raise ValueError("max_held_bytes must be at least max_body_bytes")
        return self


class MediaRules(Section):
    urls: Literal["fetch", "forward"] = "fetch"
    allowed_hosts: Annotated[
        tuple[Annotated[str, AfterValidator(_allowed_host)], ...], BeforeValidator(_listed)
    ] = ()
    client_uuids: Literal["ignore", "trust"] = "ignore"
    client_embeds: Literal["refuse", "allow"] = "refuse"


class Timeouts(Section):
    queue: Seconds = 30
    upload: Seconds = 120
    upload_idle: Seconds = 15
    download: Seconds = 30
    connect: Seconds = 5
    encode: Seconds = 120
    prefill: Seconds = 300
    decode: Seconds = 900
    request: Seconds | None = None
    stream_idle: Seconds = 120
    stream_heartbeat: Seconds = 15
    worker_keep_alive: SecondsOrOff = 2.5
    drain: SecondsOrOff = 120

    def whole_request(self) -> float:
        """By default a request may take as long as one pass through every stage."""
        waits = self.queue + self.upload + self.download
        return self.request or waits + self.encode + self.prefill + self.decode


class Probes(Section):
    path: Annotated[str, AfterValidator(_path)] = "/health"
    interval: SecondsOrOff = 5
    timeout: Seconds = 2
    fail_threshold: PositiveInt = 3
    quarantine: SecondsOrOff = 30
    evicted_ttl: SecondsOrOff = 900


class Retries(Section):
    per_request: NonNegativeInt = 2
    budget: NonNegativeInt = 100


class Cache(Section):
    max_items: NonNegativeInt = 50_000
    ttl: SecondsOrOff = 3600
    peer_ttl: SecondsOrOff = 10


class Pods(Section):
    selector: Annotated[str, Field(pattern=r"^[ -~]*[!-~][ -~]*$")]
    port: Annotated[int, Field(ge=1, le=65535)]
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")] | None = None


class WorkerConfig(Section):
    url: WorkerUrl = ""
    # Only the configuration file may have this entry, so it is never stored or sent.
    pods: Pods | None = Field(default=None, exclude=True)
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1
    dp_size: Annotated[int, Field(ge=1, le=4096)] = 1
    ec_zmq_addrs: ZmqAddresses = ()
    grpc_url: Annotated[str, AfterValidator(_grpc_address)] | None = None
    bootstrap_port: Annotated[int, Field(ge=1, le=65535)] = 8998
    drain: bool = False

    @model_validator(mode="after")
    def _has_its_addresses(self) -> Self:
        if bool(self.url) == bool(self.pods):
            raise ValueError("needs either url or pods")
        if self.pods and (self.ec_zmq_addrs or self.grpc_url):
            raise ValueError("pods give their own addresses, in annotations")
        if self.ec_zmq_addrs and len(self.ec_zmq_addrs) != self.dp_size:
            raise ValueError("ec_zmq_addrs needs one address per replica (dp_size)")
        return self


def _worker(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class PoolConfig(Section):
    workers: Annotated[
        tuple[Annotated[WorkerConfig, BeforeValidator(_worker)], ...], BeforeValidator(_listed)
    ] = ()
    policy: PolicyName = "least_work"

    @model_validator(mode="after")
    def _distinct_workers(self) -> Self:
        if len({worker.url or worker.pods for worker in self.workers}) < len(self.workers):
            raise ValueError("a worker is listed twice; give it a weight instead")
        return self


class PrefillPoolConfig(PoolConfig):
    bypass: Literal["never", "auto"] = "never"


class EncodePoolConfig(PoolConfig):
    bypass: Literal["never", "auto"] = "never"
    max_batch_images: NonNegativeInt = 0
    when_down: Literal["fail", "raw"] | None = None

    @property
    def may_go_raw(self) -> bool:
        """Whether consumers encode while no encoder is up. `bypass: auto` implies they can."""
        return self.when_down == "raw" if self.when_down else self.bypass == "auto"


class Objective(Section):
    ttft: Seconds | None = None
    tpot: Seconds | None = None


class Store(Section):
    path: FileName
    max_bytes: PositiveInt | None = None


class FleetConfig(Section):
    models: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    engine: Literal["vllm", "sglang"] = "vllm"
    api_key: Key | None = Field(default=None, repr=False)
    metadata_format: Literal["auto", "json", "base64", "raw"] = "auto"
    cache_epoch: str = ""
    kv_connector: KvConnectorName = "nixl"
    dynamic_registration: bool = False
    resume_streams: bool = False
    objective: Objective = Field(default_factory=Objective)
    store: Store | None = None
    encode: EncodePoolConfig | None = None
    prefill: PrefillPoolConfig | None = None
    decode: PoolConfig = Field(default_factory=PoolConfig)

    def pools(self) -> dict[Stage, PoolConfig]:
        return {stage: pool for stage in STAGES if (pool := getattr(self, stage)) is not None}

    @model_validator(mode="after")
    def _pools_can_work(self) -> Self:
        consumer = "prefill" if self.prefill else "decode"
        engine = ENGINES[self.engine]
        if engine.calls_own_encoders and self.encode:
            for key in ("bypass", "when_down", "max_batch_images"):
                if getattr(self.encode, key) not in (None, "never", "fail", 0):
                    raise ValueError(
                        f"encode.{key} is for vLLM; with {engine.title}, one encoder always "
                        "does all of a request's media"
                    )
            if self.store:
                raise ValueError(f"store is for vLLM; {engine.title}'s encoders write no folder")
        if self.store and not self.encode:
            raise ValueError(
                "store is the folder that encoders write to, so it needs an encode pool"
            )
        if self.prefill and self.prefill.bypass == "auto" and not engine.decoder_can_prefill:
            raise ValueError(f"prefill.bypass: {engine.title}'s decoders cannot prefill")
        workers = [worker for pool in self.pools().values() for worker in pool.workers]
        if engine.picks_own_ranks and any(w.dp_size > 1 or w.ec_zmq_addrs for w in workers):
            raise ValueError(
                f"dp_size and ec_zmq_addrs are for vLLM; {engine.title} picks its own ranks"
            )
        for stage, pool in self.pools().items():
            if not pool.workers and not self.dynamic_registration:
                raise ValueError(f"{stage}.workers needs at least one URL")
            if stage != consumer and any(worker.ec_zmq_addrs for worker in pool.workers):
                raise ValueError(f"ec_zmq_addrs belongs on {consumer} workers, not on {stage}")
        return self


class Config(Section):
    """A validated configuration. Get one from `load_config`."""

    listen: Listen = Field(default_factory=Listen)
    processes: Annotated[int, Field(ge=1, le=256)] = 1
    log_requests: bool = False
    auth: Auth = Field(default_factory=Auth)
    tenants: dict[Annotated[str, BeforeValidator(_tenant_name)], TenantConfig] = {}
    state: State | None = None
    tls: Tls = Field(default_factory=Tls)
    cors_origins: Annotated[
        tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_listed)
    ] = ()
    forward_headers: Annotated[
        tuple[Annotated[str, AfterValidator(_header)], ...], BeforeValidator(_listed)
    ] = ()
    limits: Limits = Field(default_factory=Limits)
    media: MediaRules = Field(default_factory=MediaRules)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    probes: Probes = Field(default_factory=Probes)
    retries: Retries = Field(default_factory=Retries)
    cache: Cache = Field(default_factory=Cache)
    fleets: Annotated[dict[str, FleetConfig], Field(min_length=1)]

    @property
    def has_keys(self) -> bool:
        """Whether clients need a key of the proxy's. If not, their keys go on to workers."""
        return bool(self.tenants or self.auth.api_keys)

    @property
    def has_rivals(self) -> bool:
        """Whether several tenants compete for the workers."""
        return len(self.tenants) + bool(self.auth.api_keys) > 1

    def worker_entries(self) -> list[WorkerConfig]:
        pools = (pool for fleet in self.fleets.values() for pool in fleet.pools().values())
        return [entry for pool in pools for entry in pool.workers]

    @model_validator(mode="after")
    def _each_key_has_one_owner(self) -> Self:
        owners = dict.fromkeys(map(stored_hash, self.auth.api_keys), "auth.api_keys")
        for name, tenant in self.tenants.items():
            for key in map(stored_hash, tenant.keys):
                if owners.setdefault(key, here := f"tenants.{name}") != here:
                    raise ValueError(f"{owners[key]} and {here} have the same key")
        # A lone user may well use one key for everything.
        for name in ("admin_key", "read_key") if self.has_rivals else ():
            if (given := getattr(self.auth, name)) and (owner := owners.get(stored_hash(given))):
                raise ValueError(f"auth.{name} and {owner} have the same key")
        return self

    @model_validator(mode="after")
    def _grpc_can_work(self) -> Self:
        if self.listen.grpc_port is None:
            return self
        if self.listen.grpc_port == 0 and self.processes > 1:
            raise ValueError("several processes need a fixed listen.grpc_port")
        if not any(
            fleet.dynamic_registration or any(w.grpc_url or w.pods for w in fleet.decode.workers)
            for fleet in self.fleets.values()
        ):
            raise ValueError("listen.grpc_port needs a grpc_url on the prefill and decode workers")
        return self

    @model_validator(mode="after")
    def _fleets_are_told_apart(self) -> Self:
        owners: dict[str | None, dict[str, float | None]] = defaultdict(dict)
        for name, fleet in self.fleets.items():
            for model in fleet.models or (None,):
                owners[model][name] = fleet.weight
            if fleet.dynamic_registration and not self.auth.admin_key:
                raise ValueError("dynamic registration needs auth.admin_key or ADMIN_API_KEY")
        for model, weights in owners.items():
            if len(weights) > 1 and None in weights.values():
                raise ValueError(
                    f"fleets {' and '.join(weights)} both serve {model or 'any model'}; "
                    "give each its own models, or each a weight"
                )
            if set(weights.values()) == {0}:
                raise ValueError(f"every fleet that serves {model or 'any model'} has weight 0")
        return self
