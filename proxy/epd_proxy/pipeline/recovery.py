"""What to do about a failure before the first token: mend something and try again, or give up."""

from enum import Enum, auto

from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.hop import Cause, HopError
from epd_proxy.fleet.worker import Worker
from epd_proxy.pipeline.context import Context
from epd_proxy.pipeline.encode import Encodes
from epd_proxy.pipeline.ladder import Ladder
from epd_proxy.pipeline.route import Route


class Repair(Enum):
    """How far the cure for a lost embedding has gone."""

    NONE = auto()
    RENAMED = auto()
    MOVED = auto()
    RAW = auto()


class Recovery:
    def __init__(
        self, context: Context, route: Route, ladder: Ladder, encodes: Encodes | None
    ) -> None:
        self._context = context
        self._route = route
        self._ladder = ladder
        self._encodes = encodes
        self._budget = context.budget
        self.repair = Repair.NONE
        self._repaired_on: Worker | None = None
        # Workers that answered 500, each with the prefill worker that it depended on.
        self._suspects: dict[Worker, Worker | None] = {}

    def mend(self, failure: HopError, consumer: Worker | None) -> None:
        """Returns if another try is in order. `consumer` is the worker given embeddings, if any."""
        context, worker = self._context, failure.worker
        is_encoder = worker.pool.stage == "encode"
        if self._route.prefiller is not None:
            self._route.prefiller.engine_ids = {}  # it may have restarted unnoticed
        if failure.cause is Cause.REJECTED:
            if is_encoder:
                raise failure
            self._ladder.step_down(failure)
        elif failure.cause is Cause.UNREACHED:
            context.unreachable.add(worker)
            self._route.drop(worker)
        elif failure.cause is Cause.FAILED and worker is consumer and self._encodes:
            self._repair(failure, self._encodes)
        elif failure.cause is Cause.OVERLOADED and not context.has_other_than(worker):
            raise failure
        else:
            # Calls that went out together and fail together make one retry.
            is_counted = not (is_encoder and self._encodes and not self._encodes.failure_is_new)
            if is_counted and not self._take_retry(worker):
                raise failure
            self._move_on(failure, self._route.prefiller if worker.pool.stage == "decode" else None)

    def succeeded(self, consumer: Worker | None, decoder: Worker) -> None:
        prefiller = self._route.prefiller
        self._budget.request_succeeded()
        if self._encodes and self.repair is Repair.RENAMED and consumer is self._repaired_on:
            self._encodes.keep_names()
        if prefiller is not None:
            prefiller.health.work_succeeded()
        for worker, depended_on in self._suspects.items():
            # A suspect that is still a candidate had no stand-in, and did the work itself.
            was_replaced = worker not in (
                decoder,
                prefiller,
                *self._context.candidates(worker.pool),
            )
            # A decoder also fails when the prefill worker that it reads from has died.
            if was_replaced and depended_on in (None, prefiller):
                worker.pool.strike(worker, Strike.ERROR)

    def _repair(self, failure: HopError, encodes: Encodes) -> None:
        """A 500 from a consumer reads the same for a lost embedding and for a broken worker.

        So: a new encoding on the same worker, then that encoding on another, then raw media.
        Only success at the second step shows that the first worker was at fault.
        """
        context, worker = self._context, failure.worker
        if self.repair is Repair.NONE:
            # An embedding that we chose not to ask for was our guess, so its repair is free.
            if not (encodes.relies_on_others or self._take_retry(worker)):
                encodes.forget()
                raise failure
            self.repair, self._repaired_on = Repair.RENAMED, worker
            encodes.rename()
        elif (
            self.repair is Repair.RENAMED
            and context.has_other_than(worker)
            and self._take_retry(worker)
        ):
            self.repair = Repair.MOVED
            self._move_on(failure, None)
        else:
            encodes.forget()
            self._budget.retry_failed()
            if not (context.config.retries.per_request and self._budget.allows_retry()):
                raise failure
            self.repair = Repair.RAW
            self._suspects.clear()
            encodes.discard()

    def _move_on(self, failure: HopError, depended_on: Worker | None) -> None:
        self._context.failed.add(failure.worker)
        self._route.drop(failure.worker)
        if failure.cause is Cause.FAILED:
            if depended_on is not None and depended_on in self._suspects.values():
                self._context.failed.add(depended_on)  # its second hand-off to fail
                self._suspects[depended_on] = None
            self._suspects[failure.worker] = depended_on

    def _take_retry(self, worker: Worker) -> bool:
        retries, stage = self._context.retries, worker.pool.stage
        taken = retries.get(stage, 0)
        # A repair that fails on the same worker says nothing about the rest of the fleet.
        if taken and self.repair is not Repair.RENAMED:
            self._budget.retry_failed()
        if taken >= self._context.config.retries.per_request or not self._budget.allows_retry():
            return False
        retries[stage] = taken + 1
        return True
