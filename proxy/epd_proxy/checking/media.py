"""Whether a consumer uses an encoder's embeddings, and which metadata formats it takes."""

import os
from dataclasses import replace
from typing import Literal

from epd_proxy.checking.samples import Variant
from epd_proxy.checking.trials import Route, Trials, Verdict
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.failures import Cause, WorkerError

_SAME_LOGPROBS = 1e-4
_NO_STORE = (
    "Give both the same shared_storage_path on storage that both can see, and the consumer "
    "ec_role ec_consumer. A --media-io-kwargs that only the consumer has looks the same from here."
)
_OWN_OPTIONS = (
    "The encoder has --media-io-kwargs. Give the consumer the same, and the same model path and "
    "store."
)
_NO_HANDOFF = (
    "Start it with --language-only, SGLANG_RUST_SERVER=1 and "
    "SGLANG_ENABLE_EXTERNAL_ENCODER_HANDOFF=1, and list this encoder's URL in --encoder-urls."
)


async def for_own_modality(trials: Trials, route: Route) -> Trials:
    """A model that refuses a picture but takes a sound is tried with sounds."""
    for each in (trials, replace(trials, modality="audio")):
        error = (await each.send(route, "raw", each.sample(), only_encode=True)).error
        if error is None:
            return each
        if error.status != 400:
            break
    return trials


async def try_media(trials: Trials, route: Route, metadata_format: str) -> Verdict:
    encoded = await trials.send(route, "json", trials.sample(), only_encode=True)
    if encoded.error:
        return Verdict("FAIL", encoded.error.message, "See the encoder's log.")
    if not (identifiers := encoded.identifiers):
        advice = "Give the encoder an --ec-transfer-config with ec_role ec_producer."
        return Verdict("FAIL", "the encoder publishes nothing", advice)
    not_found = _OWN_OPTIONS if identifiers[0].startswith("content:") else _NO_STORE
    has_metadata = "image_embeds" in encoded.sent["messages"][0]["content"][0]
    taken = await _try_metadata(trials, route, not_found) if has_metadata else []
    if isinstance(taken, Verdict):
        return taken
    raw = await _try_raw(trials, route, not_found)
    if raw.status == "FAIL":
        return raw._replace(result=raw.result + (f"; {' and '.join(taken)} work" if taken else ""))
    if has_metadata and metadata_format not in ("auto", "raw", *taken):
        advice = "Set metadata_format: auto."
        return Verdict("FAIL", f"the consumer refuses {metadata_format}", advice)
    if taken:
        return Verdict("ok", f"takes {', '.join(taken)}, raw")
    if trials.modality == "audio":
        return raw._replace(result=f"takes sound, but no pictures; {raw.result}")
    why = "" if has_metadata else " (the model has no metadata)"
    return raw._replace(result=f"takes raw{why}; {raw.result}")


async def try_any_picture(trials: Trials, route: Route) -> Verdict:
    """SGLang hides its embeddings, so this only checks that two pictures get different answers."""
    red, blue = [
        await trials.send(route, "raw", trials.sample(t)) for t in (Variant.RED, Variant.BLUE)
    ]
    if (error := red.error or blue.error) is None:
        if red.distance(blue) < _SAME_LOGPROBS:
            return Verdict("unsure", "answers two pictures alike", "See the workers' logs.")
        return Verdict("ok", "takes pictures")
    if "encoder_handoff" in error.message:
        advice = _NO_HANDOFF if "encode" in route else "List its encoders as the encode pool."
        return Verdict("FAIL", error.message, advice)
    # A 400 may only mean that the model takes no pictures, or that its chats cannot be handed off.
    status: Literal["unsure", "FAIL"] = "unsure" if error.status == 400 else "FAIL"
    return Verdict(status, f"a picture fails: {error.message}", "See the workers' logs.")


async def _try_metadata(trials: Trials, route: Route, not_found: str) -> list[str] | Verdict:
    """The forms that the consumer takes, or a failure after which raw media must not be tried."""
    taken = []
    for form in ("json", "base64"):
        outcome = await trials.send(route, form, trials.sample())
        if outcome.error is None:
            taken.append(form)
        elif _consumer_failed(outcome.error, route):
            return Verdict("FAIL", "the consumer does not find the embedding", not_found)
        elif outcome.error.status not in (400, 422):
            return Verdict("FAIL", outcome.error.message, "See that worker's log.")
    return taken


async def _try_raw(trials: Trials, route: Route, not_found: str) -> Verdict:
    """A consumer that lacks an embedding silently encodes the raw media itself.

    So this sends a blue picture under the uuid of a red picture that has been encoded. An answer
    about red shows that the consumer used the stored embedding.
    """
    name, red, blue = os.urandom(16).hex(), trials.sample(), trials.sample(Variant.BLUE)
    await trials.send(route, "raw", red, name, only_encode=True)
    disguised = await trials.send(route, "raw", blue, name)
    as_red, as_blue = [await trials.send(route, "raw", picture) for picture in (red, blue)]
    if error := as_red.error or as_blue.error or disguised.error:
        advice = "Give both the same --mm-processor-kwargs, and see the consumer's log."
        return Verdict("FAIL", f"raw media fails: {error.message}", advice)
    to_red, to_blue = disguised.distance(as_red), disguised.distance(as_blue)
    if as_red.distance(as_blue) < _SAME_LOGPROBS or to_red == to_blue:
        advice = "The model answers two inputs alike. Compare the workers' flags by hand."
        return Verdict("unsure", "cannot tell whether the stored embedding is used", advice)
    if to_blue < to_red:
        return Verdict("FAIL", "the consumer encodes raw media a second time", not_found)
    return Verdict("ok", "uses the stored embedding")


def _consumer_failed(error: ProxyError, route: Route) -> bool:
    # Workers are compared by URL, because each trial configures new worker objects.
    return (
        isinstance(error, WorkerError)
        and error.cause is Cause.FAILED
        and error.worker.url == (route.get("prefill") or route["decode"]).url
    )
