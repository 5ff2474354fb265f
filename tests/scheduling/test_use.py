"""An engine's use, as the page and autoscaling see it."""

import pytest

from epd_proxy.scheduling.engines import Work
from epd_proxy.scheduling.events import Ended, Started
from epd_proxy.scheduling.use import Use
from tests.pipeline.fleets import Model


@pytest.mark.parametrize(("card", "front_end"), [(0.2, 0.9), (0.8, 0), (0, 0)])
def test_use_is_the_work_that_each_place_is_given_in_a_second(card, front_end):
    model = Model("d1 d2")
    use = Use(engine := model.d1.engines[0])
    for now in range(60):
        work = Work(engine)
        work.seconds, work.front_end = card, front_end
        model.scheduler.apply(Started(work, now))
        model.scheduler.apply(Ended(work, now + 0.9))
        use.follow(engine, 1)
    assert (use.card, use.front_end) == pytest.approx((card, front_end), abs=0.01)


def test_a_call_that_is_refused_at_once_uses_next_to_nothing():
    model = Model("d1 d2")
    use, work = Use(engine := model.d1.engines[0]), Work(engine)
    work.seconds = 100
    for event in (Started(work, 0), Ended(work, 0.01)):
        model.scheduler.apply(event)
    use.follow(engine, 1)
    assert use.card < 0.01
