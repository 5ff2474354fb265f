"""Whether a worker can do the work of the stages before it, as `bypass: auto` would ask."""

from epd_proxy.checking.pictures import new_picture, try_pictures
from epd_proxy.checking.trials import Route, Trials, Verdict
from epd_proxy.fleet.worker import WorkerState

_HARMLESS = "No request fails for this: the proxy takes the usual way."


async def try_own_encoding(trials: Trials, route: Route) -> Verdict:
    if error := (await trials.send(route, "raw", new_picture())).error:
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
        if (pictures := await try_pictures(trials, route, metadata_format)).mark == "FAIL":
            advice = f"Give it the prefill workers' --ec-transfer-config. {_HARMLESS}"
            return Verdict("unsure", f"can bypass prefill for text; {pictures.result}", advice)
    return Verdict("ok", "can bypass prefill")
