"""Keeps the pods of one selector up to date, from the Kubernetes API. It needs an extra."""

import asyncio
import logging
import os
import random
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes_asyncio import client, config
from msgspec import Struct, field, json

from epd_proxy.config.schema import Pods
from epd_proxy.fleet.discovery.pods import ANNOTATION_PREFIX, MOST_PODS, Pod

log = logging.getLogger(__name__)

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PAGE = 200
# A watch is renewed this often, which also finds a connection that has died in silence.
_WATCH_SECONDS, _ANSWER_SECONDS = 20, 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4


class _Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}
    next_page: str = field(default="", name="continue")


class _Condition(Struct):
    type: str
    status: str


class _PodStatus(Struct):
    phase: str = ""
    ip: str | None = field(default=None, name="podIP")
    conditions: list[_Condition] = []


class _Object(Struct):
    """A pod, a page of them, a bookmark or an error. The client's own models are far slower."""

    metadata: _Metadata = field(default_factory=_Metadata)
    status: _PodStatus | str = field(default_factory=_PodStatus)
    items: "list[_Object] | None" = None
    code: int = 0
    message: str = ""

    def pod(self) -> Pod:
        status = self.status if isinstance(self.status, _PodStatus) else _PodStatus()
        ours = (
            (name.removeprefix(ANNOTATION_PREFIX), text)
            for name, text in self.metadata.annotations.items()
            if name.startswith(ANNOTATION_PREFIX)
        )
        return Pod(
            self.metadata.name,
            status.ip if status.phase == "Running" else None,
            _Condition("Ready", "True") in status.conditions,
            self.metadata.deletion_timestamp is not None,
            tuple(sorted(ours)),
        )


class _Event(Struct):
    type: str
    object: _Object


class _WatchError(Exception):
    pass


class PodWatch:
    def __init__(self, selection: Pods, on_change: Callable[[], object]) -> None:
        self.pods: dict[str, Pod] = {}  # They stay as they are while the watch fails.
        self.failure: str | None = None
        self.has_listed = False
        self.has_tried = asyncio.Event()
        self._selection, self._on_change = selection, on_change
        self._namespace = selection.namespace
        self._pause = _FIRST_PAUSE_SECONDS

    async def run(self) -> None:
        while True:
            try:
                # A new client reads the credentials again, in case they were what failed.
                async with client.ApiClient(await self._configuration()) as connection:
                    api = client.CoreV1Api(connection)
                    version: str | None = await self._list(api)
                    while version:
                        version = await self._watch(api, version)
            except Exception as error:  # The client lets many kinds through, and none may end this.
                self._fail(error)
            await asyncio.sleep(self._pause * random.uniform(0.5, 1))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    async def _configuration(self) -> client.Configuration:
        settings, file = client.Configuration(), os.environ.get("KUBECONFIG") or None
        if file is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            self._namespace = self._selection.namespace or _OWN_NAMESPACE.read_text().strip()
            return settings
        async with asyncio.timeout(_ANSWER_SECONDS):
            await config.load_kube_config(file, None, settings, persist_config=False)
        _, current = config.list_kube_config_contexts(file)
        own = (current or {}).get("context", {}).get("namespace")
        self._namespace = self._selection.namespace or own or "default"
        return settings

    async def _ask(self, api: client.CoreV1Api, seconds: float, **query: Any) -> Any:
        response: Any = await api.list_namespaced_pod(
            self._namespace or "",
            label_selector=self._selection.selector,
            _preload_content=False,
            _request_timeout=aiohttp.ClientTimeout(seconds, sock_connect=_ANSWER_SECONDS / 2),
            **query,
        )
        if response.status == HTTPStatus.FORBIDDEN:
            response.close()
            raise _WatchError(
                f"that is forbidden. Give the proxy a Role in namespace {self._namespace} "
                'with the rule {apiGroups: [""], resources: [pods], verbs: [list, watch]}'
            )
        if response.status not in (HTTPStatus.OK, HTTPStatus.GONE):
            async with response:
                is_status = response.content_type == "application/json"
                text = json.decode(await response.read(), type=_Object).message if is_status else ""
            raise _WatchError(f"the API server answers {response.status} {text[:200]}".strip())
        return response

    async def _list(self, api: client.CoreV1Api) -> str:
        pods: dict[str, Pod] = {}
        query: dict[str, str] | None = {}
        while query is not None:
            async with await self._ask(api, _ANSWER_SECONDS, limit=_PAGE, **query) as response:
                response.raise_for_status()
                page = json.decode(await response.read(), type=_Object)
            pods |= {each.metadata.name: each.pod() for each in page.items or ()}
            _check_count(pods)
            query = {"_continue": page.metadata.next_page} if page.metadata.next_page else None
        self.pods, self.has_listed = pods, True
        self._on_change()
        return page.metadata.resource_version

    async def _watch(self, api: client.CoreV1Api, version: str) -> str | None:
        """Returns where to go on from, or None if the server has forgotten that place."""
        query = {"resource_version": version, "timeout_seconds": _WATCH_SECONDS}
        seconds = _WATCH_SECONDS + _ANSWER_SECONDS
        asking = self._ask(api, seconds, watch=True, allow_watch_bookmarks=True, **query)
        async with await asking as response:
            if response.status == HTTPStatus.GONE:
                return None
            if self.failure is not None:
                log.info("the pods of %s are watched again", self._selection.selector)
            self.failure = None
            self.has_tried.set()
            async for line in response.content:
                event = json.decode(line, type=_Event)
                if event.type == "ERROR":
                    return None
                version, self._pause = event.object.metadata.resource_version, _FIRST_PAUSE_SECONDS
                if event.type != "BOOKMARK":
                    self._take(event.object.pod(), is_gone=event.type == "DELETED")
                await asyncio.sleep(0)  # Lines that are buffered would otherwise hold the loop.
        await asyncio.sleep(_FIRST_PAUSE_SECONDS)  # A server may end every watch at once.
        return version

    def _take(self, pod: Pod, *, is_gone: bool) -> None:
        before = self.pods.pop(pod.name, None)
        if not is_gone:
            self.pods[pod.name] = pod
            _check_count(self.pods)
        if is_gone or pod != before:
            self._on_change()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, _WatchError):
            cause = str(error)
        elif isinstance(error, aiohttp.ClientError | TimeoutError):
            cause = f"the API server cannot be reached ({type(error).__name__})"
        else:  # Its own words may quote the credentials.
            cause = (
                f"there are no usable credentials ({type(error).__name__}). Set KUBECONFIG, or run "
                "in a pod that mounts its service account's token"
            )
        failure = f"The pods of {self._selection.selector} cannot be watched: {cause}."
        if failure != self.failure:
            log.error("%s", failure)
        self.failure = failure
        self.has_tried.set()


def _check_count(pods: dict[str, Pod]) -> None:
    if len(pods) > MOST_PODS:
        raise _WatchError(f"the selector matches more than {MOST_PODS} pods")
