"""Several ingresses share a budget through a store that fails at random, before or after a commit."""

import asyncio
import random
import time
from functools import partial

import pytest

from deployments.store import budget_holds, usage
from deployments.store.store import STORE_UNAVAILABLE, Store
from deployments.usage import budgets, ledger, recorder
from deployments.usage.bill import Bill
from deployments.util.tasks import dead_tasks
from gateway.access.keys import Key
from gateway.config.live import StoreConfig
from gateway.errors import NO_QUOTA, GatewayError, unavailable
from gateway.usage.accounts import AMPLE_OUTPUT, UNLIMITED_OUTPUT
from gateway.usage.claims import Claim
from gateway.usage.days import day_of
from gateway.usage.prices import Price
from gateway.usage.records import Group, Sums, UsageRecord
from tests.support.keys import key

PRICE = Price(input=1e6, output=1e6)  # a token costs 1
NOTHING = Sums()


class FlakyStore(Store):
    def __init__(self, url, seed=0):
        super().__init__(StoreConfig(url=url))
        self.failure_rate = 0
        self._random = random.Random(seed)

    async def write(self, work, *args, **kwargs):
        self._may_fail()
        result = await super().write(work, *args, **kwargs)
        self._may_fail()
        return result

    def _may_fail(self):
        if self._random.random() < self.failure_rate:
            raise unavailable("It is down.", STORE_UNAVAILABLE)


class Ingress:
    def __init__(self, url, budget, seed=0):
        self.store = FlakyStore(url, seed)
        self.recorder = recorder.Recorder(lambda: self.store)
        self.budgets = budgets.Budgets(self.recorder)
        self.key = Key.read(key("team", budget=budget | {"per": "day"}), "key")
        self.budgets.configure([self.key])

    async def begin(self, claim, is_batch=False):
        bill = Bill(self.budgets, self.key)
        try:
            return bill, await bill.reserve(claim, PRICE, NOTHING, is_batch)
        except BaseException:
            bill.end([])
            raise

    async def stop(self):
        self.store.failure_rate = 0
        assert await self.recorder.flush()
        await self.budgets.stop()
        assert self.budgets.accounts_in_use() == 0


def end(bill, tokens):
    group = Group("team", day_of(time.time()), "chat", "")
    sums = Sums(1, input_tokens=tokens, cost=float(tokens))
    bill.end([UsageRecord(time.time(), "id", group, sums, "", False, None, 0, "ok", 200)])


@pytest.fixture(autouse=True)
def short_periods(monkeypatch):
    monkeypatch.setattr(ledger, "_PERIOD_S", 0.02)
    monkeypatch.setattr(ledger, "_CONTENDED_PERIOD_S", 0.002)
    monkeypatch.setattr(recorder, "_RETRY_S", 0.01)


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_is_used_up_and_passed_by_one_prompt_at_most(url, seed):
    chance = random.Random(seed)
    whole = chance.choice([300, 5000, 100_000])
    longest_prompt = whole // 20
    used = []

    async def client(ingresses):
        while True:
            prompt = chance.randint(1, longest_prompt)
            choices = chance.choice([1, 1, 4])
            most = chance.choice([whole // 50, whole // 10, UNLIMITED_OUTPUT])
            claim = Claim(prompt + chance.randint(0, 9), 0, choices, 1, most, most != UNLIMITED_OUTPUT)
            try:
                bill, limit = await chance.choice(ingresses).begin(claim)
            except GatewayError as error:
                if error.code == NO_QUOTA and choices == 1:
                    return
                await asyncio.sleep(0.005)
                continue
            await asyncio.sleep(chance.random() / 100)
            used.append(prompt + choices * chance.choice([limit, min(limit, whole // 100)]))
            end(bill, used[-1])

    async def run():
        budget = [{"tokens": whole}, {"cost": whole}, {"tokens": 2 * whole, "cost": whole}][seed % 3]
        ingresses = [Ingress(url, budget, seed)]
        clients = [asyncio.create_task(client(ingresses)) for _ in range(8)]
        for number in range(2):  # they join while it is being spent
            await asyncio.sleep(0.02)
            ingresses.append(Ingress(url, budget, seed + number))
        for ingress in ingresses:
            ingress.store.failure_rate = 0.1
        await asyncio.wait_for(asyncio.gather(*clients), 120)
        for ingress in ingresses:
            await ingress.stop()
        return await ingresses[0].store.read(partial(usage.recent_days, keys=["team"], now=time.time()))

    stored = sum(asyncio.run(run())["team"].values(), Sums())
    assert whole <= sum(used) <= whole + longest_prompt
    assert stored.input_tokens == sum(used)
    assert stored.requests == len(used)


def test_ingresses_that_lose_the_store_go_on_with_their_own_shares(url):
    async def spend_all(ingress):
        spent = 0
        with pytest.raises(GatewayError, match="store is down") as raised:
            while True:
                bill, _ = await ingress.begin(Claim(10, 0, 1, 1, 90))
                end(bill, 100)
                spent += 100
        assert raised.value.status == 503
        return spent

    async def run():
        ingresses = [Ingress(url, {"tokens": 4000}) for _ in range(2)]
        accounts = [ingress.budgets._ledger.books["team"].accounts["tokens"] for ingress in ingresses]
        async with asyncio.timeout(30):
            while any(account.owns_all or account.credit != 1000 for account in accounts):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        for ingress in ingresses:
            ingress.store.failure_rate = 1
        spent = [await spend_all(ingress) for ingress in ingresses]
        for ingress in ingresses:
            await ingress.stop()
        return spent

    assert asyncio.run(run()) == [1000, 1000]


def test_what_a_dead_ingress_held_comes_free(url, monkeypatch):
    monkeypatch.setattr(budget_holds, "_SILENCE_S", 0.3)
    monkeypatch.setattr(ledger, "_STEADY_S", 0)

    async def run():
        dead = Ingress(url, {"tokens": 1000})
        await dead.begin(Claim(10, 0, 1, 1, 5000))
        dead.store.failure_rate = 1
        return (await Ingress(url, {"tokens": 1000}).begin(Claim(10, 0, 1, 1, 5000)))[1]

    assert asyncio.run(run()) == 1000


def test_a_reply_waits_for_reservations_rather_than_be_cut_by_them(tmp_path):
    async def run():
        ingress = Ingress(f"sqlite:///{tmp_path}/store.db", {"tokens": 1000})
        first, _ = await ingress.begin(Claim(10, 0, 1, 1, 900))
        second = asyncio.create_task(ingress.begin(Claim(10, 0, 1, 1, 900)))
        await asyncio.sleep(0.1)
        assert not second.done()
        end(first, 50)
        return (await second)[1]

    assert asyncio.run(run()) == 900


def test_a_request_that_has_waited_too_long_may_be_sent_again(tmp_path, monkeypatch):
    async def run():
        ingress = Ingress(f"sqlite:///{tmp_path}/store.db", {"tokens": 1000})
        await ingress.begin(Claim(10, 0, 1, 1, 900))
        monkeypatch.setattr(budgets, "_WAIT_S", 0.05)
        await ingress.begin(Claim(10, 0, 1, 1, 900))

    with pytest.raises(GatewayError, match="reserved by its running requests") as raised:
        asyncio.run(run())
    assert raised.value.code == "rate_limit_exceeded"


@pytest.mark.parametrize(
    ("whole", "limit"), [(300_000, AMPLE_OUTPUT), (2_000_000, 65_536), (50_000_000, UNLIMITED_OUTPUT)]
)
def test_sixteen_requests_without_a_limit_run_side_by_side(tmp_path, whole, limit):
    async def run():
        ingress = Ingress(f"sqlite:///{tmp_path}/store.db", {"tokens": whole})
        return [(await ingress.begin(Claim(500, 0, 1, 1, has_limit=False)))[1] for _ in range(16)]

    limits = asyncio.run(run())
    assert limits[0] == limit
    assert min(limits) >= limit // 2  # the shares shrink with what is free


def test_a_batch_leaves_room_for_live_requests(tmp_path):
    async def run():
        ingress = Ingress(f"sqlite:///{tmp_path}/store.db", {"tokens": 1000})
        lines = [asyncio.create_task(ingress.begin(Claim(10, 0, 1, 1, 90), is_batch=True)) for _ in range(10)]
        await asyncio.wait(lines[:6])
        _, live_limit = await ingress.begin(Claim(10, 0, 1, 1, 300))
        return len([line for line in lines if line.done()]), live_limit

    assert asyncio.run(run()) == (6, 300)


def test_a_waiting_request_follows_its_budget_into_another_unit(tmp_path):
    async def run():
        ingress = Ingress(f"sqlite:///{tmp_path}/store.db", {"tokens": 1000})
        await ingress.begin(Claim(10, 0, 1, 1, 900))
        waiting = asyncio.create_task(ingress.begin(Claim(10, 0, 1, 1, 900)))
        await asyncio.sleep(0.1)
        assert not waiting.done()

        ingress.budgets.configure([Key.read(key("team", budget={"cost": 500, "per": "day"}), "key")])
        _, limit = await waiting
        assert limit == 500
        assert dead_tasks() == []

        holds = await ingress.store.write(partial(budget_holds.of_others, holder="another", frees_silent=False))
        assert [list(accounts) for accounts in holds.values()] == [["team cost"]]

    asyncio.run(run())


def test_an_ingress_that_alone_is_cut_off_stops_spending_before_its_holds_are_freed(url, monkeypatch):
    monkeypatch.setattr(ledger, "_STEADY_S", 0)
    monkeypatch.setattr(ledger, "_TRUSTED_S", 0.8)
    monkeypatch.setattr(budget_holds, "_SILENCE_S", 1)

    async def spend_all(ingress):
        spent = 0
        while True:
            try:
                bill, limit = await ingress.begin(Claim(1, 0, 1, 1, 99))
            except GatewayError as error:
                return spent, error.code
            end(bill, 1 + limit)
            spent += 1 + limit

    async def run():
        cut_off = Ingress(url, {"tokens": 1000})
        other = Ingress(url, {"tokens": 1000})
        while not (cut_off.budgets._ledger._others and cut_off.budgets._ledger.books["team"].accounts["tokens"].credit):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        cut_off.store.failure_rate = 1
        spent, code = await spend_all(other)  # which has to wait until the silent holds are freed
        assert 1000 <= spent <= 1001
        assert code == NO_QUOTA
        assert await spend_all(cut_off) == (0, STORE_UNAVAILABLE)

    asyncio.run(run())
