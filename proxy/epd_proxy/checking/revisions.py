"""Whether a fleet's workers run the same weights and media options, by the proxy's own probes."""

from typing import Literal

from epd_proxy.checking.trials import Verdict
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions.signals import MODEL_PATH
from epd_proxy.revisions.surveyor import Surveyor

_DIFFERS = "Load one model everywhere, with the same --mm-processor-kwargs and --media-io-kwargs."
_UNVERIFIED = (
    "Set the fleet's api_key, if the workers have one. Otherwise only the version, the sizes and "
    "the name of the model's folder are compared, so give new weights a folder with a new name."
)


async def compare_workers(surveyor: Surveyor, fleet: Fleet) -> dict[WorkerState, Verdict]:
    workers = [worker for pool in fleet.pools.values() for worker in pool.workers.values()]
    for worker in workers:
        worker.left_at = None  # Draining workers are checked too.
    survey = surveyor.new(fleet, None)
    survey.follow(fleet)
    await survey.finish()
    survey.stop()
    verdicts = {}
    for worker in workers:
        if worker in survey.differences:
            # Plain servers exchange no tensors, so among them only a different model is a fault.
            is_fault = len(fleet.pools) > 1 or MODEL_PATH in survey.differences[worker]
            status: Literal["FAIL", "unsure"] = "FAIL" if is_fault else "unsure"
            verdicts[worker] = Verdict(status, survey.differences[worker], _DIFFERS)
        elif len(fleet.pools) == 1:
            continue
        elif survey.state_of(worker) == "verified":
            verdicts[worker] = Verdict("ok", "has the same weights and media options as its peers")
        elif fleet.engine.can_be_compared:
            verdicts[worker] = Verdict("unsure", "its weights cannot be compared", _UNVERIFIED)
    return verdicts
