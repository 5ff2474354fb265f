"""Faults that the simulation must find, each with the source edits that bring the fault back."""

_SUSPICION, _READINGS = "fleet/suspicion.py", "scheduling/readings.py"
_QUEUE, _SCORE = "scheduling/queue.py", "scheduling/score.py"
_NOT_AVOIDED = (_SUSPICION, "now < self._clients[client].until or worker.load", "False")

SAFEGUARDS = {
    "Whole replies fill a worker's own queue": [(_SCORE, "is_slow or engine.is_full()", "is_slow")],
    "A tenant waits behind another's adapter": [
        (_QUEUE, "left -= not waiter.job.is_claim", "left = 0")
    ],
    "A worker that spoils answers attracts requests": [
        _NOT_AVOIDED,
        (_SUSPICION, "math.prod(chances) < _CHANCE", "False"),
    ],
    "A worker that refuses keeps being tried": [_NOT_AVOIDED],
    "A large prompt starves below capacity": [(_QUEUE, "if now < lane.next_jump_at", "if True")],
    "Requests wait beside idle workers": [
        (_SCORE, "best = self._rather_than_wait(best, roomy)", "pass")
    ],
    "One system prompt fills one worker's cache": [
        (_SCORE, "engine.intake > pool.fair_intake", "False")
    ],
    "Waiting for an adapter counts as full": [
        (_READINGS, "if not gauges.running:", "if False:"),
        (_READINGS, "if gauges.deferred:", "gauges.waiting += gauges.deferred\n    if False:"),
    ],
    "A wrong estimate closes a worker": [(_READINGS, "    if done:", "    if False:")],
    "Frozen metrics close a worker": [
        (_READINGS, "engine.answered_at < since and gauges.running > 0", "True"),
        (_READINGS, "if not gauges.running:", "if False:"),
        (_READINGS, "now - engine.moved_at < _LONGEST_STEP", "True"),
        (_READINGS, "engine.on_time_at > since", "False"),
    ],
    "A bad client ejects sound workers": [(_SUSPICION, "math.prod(chances) < _CHANCE", "True")],
    "A replica passes over another's higher priority": [
        ("scheduling/scheduler.py", "reserved |= claimed", "pass")
    ],
    "A call whose end was lost stays as load": [
        ("scheduling/peers.py", "self._repair(calls, record, now)", "pass")
    ],
}
