"""Traffic and broken workers that have misled the scheduler, over sockets."""

import asyncio
import itertools
import random
import re
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from bench.harness.pictures import stand_in
from epd_proxy.testing import Fault, Timing, sglang
from tests.support import assert_right, calls, chat, image, rig, until
from tests.tenants.teams import READER, key, teams

# With this, no request is refused or moved up for the time that it has waited.
PATIENT = {"timeouts": {"queue": 600}}
BATCHED = Timing(batch_tokens=8192, decode_token=0.01)
# Such an answer outlasts any test, so it keeps its slot until its client hangs up.
ENDLESS = {"max_tokens": 15_000}
# Their answers take time, so a worker that fails at once is always the least busy.
FOUR = {"encoders": 0, "decoders": 4, "timing": Timing(decode_token=0.005)}


def words(name, tokens):
    """A prompt of that many tokens. Prompts with different names share no real prefix."""
    return random.Random(str(name)).randbytes(2 * tokens).hex()


def senders(worker):
    return [record.body["user"] for record in worker.requests]


def was_held(reply):
    return "hold;dur" in reply.headers["Server-Timing"]


async def total(client, name):
    text = (await client.get("/metrics", headers=READER)).raw.decode()
    return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))


def held(client, tenant=None):
    """The held requests. A scrape of /metrics would make the proxy poll workers more often."""
    (fleet,) = client.proxy._server.runtime.fleets
    return sum(tenant in (None, job.tenant.name) for job in fleet.scheduler.queue.waiters)


async def ejected(client):
    workers = (await client.get("/status?data", headers=READER)).json["workers"]
    return [each["url"] for each in workers if each["state"] == "ejected"]


async def read_again(*workers, times=1):
    """Waits until the proxy has asked each worker for its metrics that many more times."""

    def counts():
        return [sum(probe.path == "/metrics" for probe in worker.probes) for worker in workers]

    before = counts()
    await until(
        lambda: all(now >= then + times for now, then in zip(counts(), before, strict=True))
    )


async def replies_to(tasks):
    await until(lambda: all(task.done() for task in tasks))
    return [task.result() for task in tasks]


@asynccontextmanager
async def open_requests():
    """A list for requests whose clients hang up at the end."""
    tasks = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def closed_loop(clients, send):
    """Each client calls `send` with a new number when it has its reply. Yields the replies."""
    replies, numbers, ending = [], itertools.count(), asyncio.Event()

    async def keep_sending():
        while not ending.is_set():
            replies.append(await send(next(numbers)))

    async with open_requests() as tasks:
        tasks += [asyncio.create_task(keep_sending()) for _ in range(clients)]
        yield replies
        ending.set()
        await replies_to(tasks)


def report_reasons(worker, deferred=lambda: 0):
    """The worker also says why requests wait. `deferred` counts those that wait for an adapter."""
    metrics = worker._engine.metrics

    def by_reason(match):
        labels, full = match[1], float(match[2])
        name = "vllm:num_requests_waiting"
        return (
            f"{name}{{{labels}}} {full + deferred()}\n"
            f'{name}_by_reason{{{labels},reason="capacity"}} {full}\n'
            f'{name}_by_reason{{{labels},reason="deferred"}} {deferred()}'
        )

    worker._engine.metrics = lambda: re.sub(
        r"vllm:num_requests_waiting{(.*)} (\S+)", by_reason, metrics()
    )


async def test_streams_of_high_priority_get_the_next_free_slots_before_an_unstreamed_batch():
    settings, timing = teams(a={"priority": 1}) | PATIENT, replace(BATCHED, consumer_slots=4)
    async with (
        rig(settings, encoders=0, timing=timing) as (client, fleet),
        open_requests() as tasks,
    ):
        (worker,) = fleet.decoders
        report_reasons(worker)
        for number in range(80):
            body = chat(text=words(number, 50), user=str(number), **ENDLESS)
            tasks.append(client.start(body, headers=key("a")))
        await until(lambda: worker.active > 4 and worker.active + held(client) == 80)
        await read_again(worker, times=2)
        body = chat(stream=True, max_tokens=2, user="urgent")
        tasks += (urgent := [client.start(body, headers=key("b")) for _ in range(6)])
        await until(lambda: worker.active + held(client) == 86)
        ahead = [int(name) for name in senders(worker) if name != "urgent"]
        assert len(ahead) <= 8, "more than one round of the batch waits on the worker"
        # Just enough of the batch ends to leave one slot free.
        for number in ahead[:-3]:
            tasks[number].cancel()
        # Calls that are sent together may pass each other on the wire, so this watches the queue.
        await until(lambda: not held(client, "b") or held(client, "a") < 80 - len(ahead))
        assert held(client, "b") == 0
        for number in set(range(80)) - set(ahead):
            tasks[number].cancel()
        assert [reply.status for reply in await replies_to(urgent)] == [200] * 6


async def test_a_queue_for_one_workers_adapter_keeps_nobody_from_the_other_workers():
    options = {"encoders": 0, "decoders": 3, "timing": replace(BATCHED, consumer_slots=2)}
    async with rig(teams() | PATIENT, **options) as (client, fleet), open_requests() as tasks:
        holder = fleet.decoders[0]
        holder.model.adapters["tuned"] = ("/tuned", "")
        await client.get("/v1/models", headers=key("a"))
        body = chat(model="tuned", stream=True, **ENDLESS)
        tasks += [client.start(body, headers=key("a")) for _ in range(12)]
        await until(lambda: holder.active > 2 and holder.active + held(client) == 12)
        await read_again(holder, times=2)
        for wave in range(10):
            bodies = [chat(text=words((wave, n), 200), stream=True, max_tokens=2) for n in range(4)]
            tasks += [client.start(body, headers=key("b")) for body in bodies]
            assert [reply.status for reply in await replies_to(tasks[-4:])] == [200] * 4
        assert held(client) > 0
        assert len(calls(fleet.decoders[1:])) == 40


def answer_nothing(worker):
    generate = worker._engine._generate

    async def empty(*arguments):
        return replace(await generate(*arguments), choices=[""], finish_reason="stop")

    worker._engine._generate = empty


def refuse_the_length(worker):
    worker._engine._settings = replace(worker._engine._settings, max_model_len=64)


def end_in_an_error(worker):
    worker.inject(Fault(stream_error=True, after_tokens=1), times=None)


def is_sound(reply):
    return reply.status == 200 and b'"error"' not in reply.raw and len(reply.text) == 8


def asking(client, **fields):
    return lambda number: client.post(chat(text=words(number, 200), max_tokens=8, **fields))


@pytest.mark.parametrize(
    ("spoil", "stream"),
    [
        (answer_nothing, False),
        (answer_nothing, True),
        (refuse_the_length, False),
        (end_in_an_error, True),
    ],
)
async def test_a_worker_that_spoils_answers_at_once_gets_at_most_its_share_and_soon_none(
    spoil, stream
):
    settings = {"probes": {"quarantine": 600}}
    async with rig(settings, **FOUR) as (client, fleet):
        spoil(broken := fleet.decoders[0])
        async with closed_loop(6, asking(client, stream=stream)) as replies:
            await until(lambda: len(replies) >= 60)
            await until(lambda: ejected(client))
        spoiled = len(broken.requests)
        assert 0 < sum(not is_sound(reply) for reply in replies) <= spoiled <= len(replies) / 4
        async with closed_loop(6, asking(client, stream=stream)) as later:
            await until(lambda: len(later) >= 18)
        assert all(map(is_sound, later))
        assert (len(broken.requests), await ejected(client)) == (spoiled, [broken.url])


@pytest.mark.parametrize("status", [404, 401])
async def test_a_worker_that_refuses_the_model_or_the_key_gets_less_than_its_share(status):
    async with rig(**FOUR) as (client, fleet):
        (refuser := fleet.decoders[0]).inject(Fault(status=status), times=None)
        async with closed_loop(8, asking(client)) as replies:
            await until(lambda: len(replies) >= 100)
        assert all(map(is_sound, replies))
        assert 0 < len(refuser.requests) < len(replies) / 4


async def test_a_large_prompt_is_served_while_small_ones_keep_coming():
    timing = replace(BATCHED, prefill_token=4e-5, decode_token=0.002, batch_tokens=2048)
    settings, objective = {"timeouts": {"queue": 12}}, {"objective": {"ttft": 0.75}}
    async with rig(settings, objective, encoders=0, timing=timing) as (client, _):

        def send(name, tokens=1000):
            return client.post(chat(text=words(name, tokens), stream=True, max_tokens=2))

        async with closed_loop(12, send) as replies:
            await until(lambda: len(replies) >= 24 and held(client))
            large = await send("large", 12_000)
        assert (large.status, was_held(large)) == (200, True)
        assert {reply.status for reply in replies} == {200}


def scan(rng):
    """A page or a few, of which one in eight is a photograph straight from a phone."""
    sides = [90 if rng.random() < 1 / 8 else rng.choice((30, 45)) for _ in range(3)]
    urls = [stand_in(rng, 28 * side, 28 * side, 1000) for side in sides[: rng.choice((1, 1, 2, 3))]]
    pages = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return chat(*pages, stream=True, max_tokens=rng.randint(5, 30))


async def test_no_scan_starves_below_capacity():
    # These read prompts about four times as fast as an H100, which takes 80% of their time.
    timing = Timing(
        batch_tokens=8192,
        decode_token=0.0065,
        prefill_token=5.5e-6,
        encode_megapixel=0.01,
    )
    settings, objective = {"timeouts": {"queue": 15}}, {"objective": {"ttft": 0.4, "tpot": 0.08}}
    async with (
        rig(settings, objective, encoders=0, decoders=2, timing=timing) as (client, _),
        open_requests() as tasks,
    ):
        rng = random.Random(0)
        # The scans keep coming, so none of the first 90 is saved by a queue that runs dry.
        while len(tasks) < 90 or not all(task.done() for task in tasks[:90]):
            # A busy machine slows the workers, and the load must stay below their capacity.
            await until(lambda: sum(not task.done() for task in tasks) < 16)
            tasks.append(client.start(scan(rng)))
            await asyncio.sleep(rng.expovariate(30))
        replies = await replies_to(tasks[:90])
        assert [reply.status for reply in replies] == [200] * 90
        assert any(map(was_held, replies))


async def test_no_long_prompt_is_held_while_a_worker_of_a_large_pool_is_idle():
    async with (
        rig(PATIENT, {"objective": {"ttft": 1}}, encoders=0, decoders=64) as (client, fleet),
        open_requests() as tasks,
    ):
        for worker in fleet.decoders:
            worker.inject(Fault(hang=True))
        tasks += [client.start(chat(text=words(n, 20_000), stream=True)) for n in range(64)]
        await until(lambda: len(calls(fleet.decoders)) + held(client) == 64)
        assert [len(worker.requests) for worker in fleet.decoders] == [1] * 64
        for task in tasks:
            task.cancel()
        await client.settle()
        assert await total(client, "epd_requests_total") == 64
        assert await total(client, "epd_hold_seconds_count") == 0


async def served_one_by_one(client, tasks, count):
    for number in range(count):
        body = chat(text=words(number, 50), stream=True, max_tokens=2)
        tasks.append(client.start(body, headers=key("b")))
        await replies_to(tasks[-1:])
    return await replies_to(tasks[-count:])


@pytest.mark.parametrize("stream", [False, True])
async def test_requests_that_wait_for_an_adapter_do_not_make_their_worker_full(stream):
    async with (
        rig(teams() | PATIENT, encoders=0, timing=BATCHED) as (client, fleet),
        open_requests() as tasks,
    ):
        (worker,) = fleet.decoders
        worker.model.adapters |= {name: (f"/{name}", "") for name in ("loaded", "unloaded")}
        worker.inject(Fault(hang=True, only="unloaded"), times=None)
        report_reasons(worker, lambda: sum(b"unloaded" in each.raw for each in worker.requests))
        for model in ("loaded", "unloaded", "unloaded"):
            body = chat(model=model, stream=stream, **ENDLESS)
            tasks.append(client.start(body, headers=key("a")))
            await until(lambda: worker.active == len(tasks))
        await read_again(worker, times=2)
        replies = await served_one_by_one(client, tasks, 5)
        assert [(reply.status, was_held(reply)) for reply in replies] == [(200, False)] * 5
        assert not any(task.done() for task in tasks[:3])


async def test_metrics_correct_the_estimate_of_a_prompt_that_the_worker_cuts_short():
    async with (
        rig(teams() | PATIENT, encoders=0, timing=BATCHED) as (client, fleet),
        open_requests() as tasks,
    ):
        (worker,) = fleet.decoders
        process = worker._engine._processor.process

        async def truncated(job):
            return [piece[:4000] for piece in await process(job)]

        worker._engine._processor.process = truncated
        body = chat(text="x" * 1_500_000, truncate_prompt_tokens=1000, **ENDLESS)
        tasks.append(client.start(body, headers=key("a")))
        await until(lambda: worker.stats.prompt_tokens)
        first, *later = await served_one_by_one(client, tasks, 5)
        assert first.status == 200
        assert [(reply.status, was_held(reply)) for reply in later] == [(200, False)] * 4
        assert not tasks[0].done()


@pytest.mark.parametrize("running", [0, 4])
async def test_frozen_metrics_that_show_a_queue_are_ignored_while_streams_flow(running):
    async with (
        rig(teams() | PATIENT, encoders=0, timing=BATCHED) as (client, fleet),
        open_requests() as tasks,
    ):
        (worker,) = fleet.decoders
        frozen = re.sub(r"(_waiting{.*}) \S+", r"\1 16", worker._engine.metrics())
        frozen = re.sub(r"(_running{.*}) \S+", rf"\1 {running}", frozen)
        worker._engine.metrics = lambda: frozen

        def send(number):
            body = chat(text=words(number, 50), stream=True, max_tokens=8)
            return client.post(body, headers=key("ab"[number % 2]))

        async with closed_loop(8, send) as replies:
            await read_again(worker, times=3)
            await until(lambda: len(replies) >= 40)
        assert all(map(is_sound, replies))
        body = chat(stream=True, **ENDLESS)
        tasks += [client.start(body, headers=key(name)) for name in "ab" * 8]
        await until(lambda: worker.active == 16)
        assert held(client) == 0


@pytest.mark.parametrize("others", [0, 4], ids=["alone", "beside a sound client"])
async def test_a_client_whose_streams_fail_on_every_worker_ejects_none(others):
    settings = {"probes": {"quarantine": 600}}
    async with rig(settings, **FOUR) as (client, fleet):
        for worker in fleet.decoders:
            worker.inject(Fault(stream_error=True, after_tokens=1, only="poison"), times=None)

        def sender(name):
            return lambda number: client.post(
                chat(text=f"{words(number, 50)} {name}", stream=True, max_tokens=8),
                headers=key(name),
            )

        async with (
            closed_loop(others, sender("sound")) as sound,
            closed_loop(2, sender("poison")) as failed,
        ):
            await until(lambda: len(failed) >= 80)
        assert all(reply.error for reply in failed)
        assert all(map(is_sound, sound))
        assert all(any(b"poison" in each.raw for each in w.requests) for w in fleet.decoders)
        assert await ejected(client) == []


@pytest.mark.parametrize("limits", [{}, {"max_in_flight": 1}], ids=["held", "at admission"])
@pytest.mark.parametrize(("is_low_first", "expected"), [(False, "5 0 -5"), (True, "-5 0 5")])
async def test_priorities_wait_in_the_order_that_the_sglang_server_gives_them(
    limits, is_low_first, expected, monkeypatch
):
    info, flag = sglang.info, {"schedule_low_priority_values_first": is_low_first}
    monkeypatch.setattr(sglang, "info", lambda *arguments: info(*arguments) | flag)
    settings = teams() | PATIENT | {"limits": limits}
    async with rig(settings, engine="sglang") as (client, fleet), open_requests() as tasks:
        (worker,) = fleet.decoders
        worker.inject(Fault(hang=True), times=None)
        # A long prompt keeps the next one held. Admission reads the priority only of a short one.
        names, tokens = ["first", "0", "-5", "5"], 50 if limits else 200_000
        for name in names:
            priority = {} if name == "first" else {"priority": int(name)}
            body = chat(text=words(name, tokens), user=name, stream=True, **priority)
            tasks.append(client.start(body, headers=key("a")))

            async def has_arrived():
                waiting = held(client) + (await client.load())["queued"]
                return (worker.active, waiting) == (1, len(tasks) - 1)

            await until(has_arrived)
        for count in (2, 3, 4):
            tasks[names.index(senders(worker)[-1])].cancel()
            await until(lambda count=count: len(worker.requests) >= count)
        assert senders(worker)[1:] == expected.split()


@pytest.mark.parametrize("is_drained", [False, True], ids=["down", "drained"])
@pytest.mark.parametrize("encode", [{}, {"when_down": "fail"}], ids=["by default", "told to fail"])
async def test_with_a_bypass_consumers_encode_when_no_encoder_serves(is_drained, encode):
    settings, pools = {"auth": {"admin_key": "admin"}}, {"encode": {"bypass": "auto", **encode}}
    async with rig(settings, pools, encoders=2) as (client, fleet):
        for encoder in fleet.encoders:
            if is_drained:
                drain = await client.post({}, f"/drain?url={encoder.url}", {"X-API-Key": "admin"})
                assert drain.status == 200
            else:
                await encoder.stop()
        # The first of these find the encoders gone, and the rest come after their ejection.
        for seed in range(6):
            if encode:
                assert (await client.post(chat(image(seed)))).status == 503
            else:
                await assert_right(client, fleet, chat(image(seed)))
        assert (calls(fleet.encoders), fleet.decoders[0].stats.encodes) == ([], 0 if encode else 6)


@pytest.mark.parametrize("prefill_token", [2e-6, 2e-5])
async def test_conversations_with_one_system_prompt_use_the_cache_of_the_whole_pool(prefill_token):
    # One worker's cache holds 16 of the conversations.
    # Were prefill free, a cached prefix would be worth nothing and conversations would wander.
    timing = Timing(prefix_cache_tokens=20_000, prefill_token=prefill_token)
    async with rig(encoders=0, decoders=4, timing=timing) as (client, fleet):
        await client.post(chat(text="This starts the polls, which give the caches' sizes."))
        await read_again(*fleet.decoders, times=2)
        system = {"role": "system", "content": words("rules", 2000)}
        talks = [[system] for _ in range(40)]

        async def take_turns(tokens):
            """Returns the part of these prompts that was cached."""
            for worker in fleet.decoders:
                worker.stats.prefix_hit_tokens = worker.stats.prompt_tokens = 0
            for number, talk in enumerate(talks):
                talk.append({"role": "user", "content": words((number, len(talk)), tokens)})
                reply = await client.post({"model": "m", "messages": talk})
                talk.append({"role": "assistant", "content": reply.text})
            stats = [worker.stats for worker in fleet.decoders]
            return sum(s.prefix_hit_tokens for s in stats) / sum(s.prompt_tokens for s in stats)

        await take_turns(1000)
        await take_turns(20)
        # The system prompt alone makes 0.64, and the most that can be cached is 0.98.
        assert await take_turns(20) > 0.9
        assert min(len(worker.requests) for worker in fleet.decoders) > 3
