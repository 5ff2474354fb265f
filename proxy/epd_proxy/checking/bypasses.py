"""Whether a worker can do the work of the stages before it, for a bypass or after preemption."""

from epd_proxy.checking.media import try_media
from epd_proxy.checking.trials import Route, Trials, Verdict
from epd_proxy.fleet.worker import WorkerState

_HARMLESS = "No request fails for this: the proxy takes the usual way."


async def try_own_encoding(trials: Trials, route: Route) -> Verdict:
    if error := (await trials.send(route, "raw", trials.sample())).error:
        advice = f"Let it load the vision model and take pictures. {_HARMLESS}"
        return Verdict("unsure", f"cannot bypass encode: {error.message}", advice)
    return Verdict("ok", "can bypass encode")


async def try_own_prefill(
    trials: Trials, decoder: WorkerState, encoder: WorkerState | None, metadata_format: str
) -> Verdict:
    if error := (await trials.send({"decode": decoder})).error:
        return Verdict("unsure", f"cannot bypass prefill: {error.message}", _HARMLESS)
    if encoder is not None:
        route: Route = {"encode": encoder, "decode": decoder}
        if (pictures := await try_media(trials, route, metadata_format)).status == "FAIL":
            advice = f"Give it the prefill workers' --ec-transfer-config. {_HARMLESS}"
            return Verdict("unsure", f"can bypass prefill for text; {pictures.result}", advice)
    return Verdict("ok", "can bypass prefill")


async def try_recomputing(trials: Trials, decoder: WorkerState, encoder: WorkerState) -> Verdict:
    """A decoder that is short of memory preempts a request, and later prefills it again."""
    outcome = await trials.send({"encode": encoder, "decode": decoder}, "json", trials.sample())
    # A decoder that refuses metadata is sent raw media instead, which it can encode itself.
    if outcome.error is not None and outcome.error.status not in (400, 422):
        advice = "Give it the prefill workers' --ec-transfer-config. Preempted requests die now."
        return Verdict("unsure", "cannot compute a prompt with a picture again", advice)
    return Verdict("ok", "survives preemption")
