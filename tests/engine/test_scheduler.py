"""The scheduler and its prefetch policy under random delays, deaths and errors."""

import itertools
import random
from collections import Counter, deque

import pytest

from stoker._engine.budget import Account, Budget
from stoker._engine.prefetch import IdleTime, PrefetchConfig, PrefetchHistory, PrefetchPolicy
from stoker._engine.scheduler import Scheduler
from stoker._protocol.messages import Done, Failure, Mode, Sized
from stoker._sampling.sampler_iterator import IndexBatch

MB = 1 << 20
FAILURE = Failure(None, "bad sample")


def schedule(policy, budget, batches, **options):
    order = (IndexBatch(n, keys[0], len(keys), keys, None) for n, keys in enumerate(batches))
    ids = itertools.count(1)
    return Scheduler(policy, Account(budget), lambda: next(order, None), ids, **options)


class Simulation:
    """One epoch. `shape` decides what is loaded, and `timing` in what order things happen."""

    def __init__(self, shape, timing):
        self.timing = timing
        self.in_order = shape.random() < 0.8
        self.splits = shape.random() < 0.7
        workers, self.rows = shape.randint(1, 6), shape.randint(1, 12)
        self.row_bytes = shape.choice([100, MB // 2, 3 * MB, 20 * MB])
        samples = list(range(shape.randint(1, 150)))
        self.batches = [samples[at : at + self.rows] for at in range(0, len(samples), self.rows)]
        self.bad = set(shape.sample(samples, min(len(samples), shape.choice([0, 0, 1, 4]))))
        self.batch_bytes = self.rows * self.row_bytes
        self.budget = Budget(int(self.batch_bytes * shape.choice([0.3, 1, 2.5, 4, 9, 1000])))
        config = PrefetchConfig(
            workers,
            prefetch=shape.randint(1, 4),
            probes=True,
            splits=self.splits,
            in_place=self.splits,
            counts_held=shape.random() < 0.5,
            adapts=self.in_order and shape.random() < 0.5,
            cores=shape.choice([None, 1, 2]),
        )
        self.policy = PrefetchPolicy(config, PrefetchHistory())
        self.scheduler = schedule(self.policy, self.budget, self.batches, in_order=self.in_order)
        self.task_seconds = shape.choice([1e-4, 2e-3, 1.0])
        self.clock = 0.0
        self.hoards = shape.random() < 0.2
        self.queues = [deque() for _ in range(workers)]
        self.loaded_by = {}
        self.held = 0
        self.most_bytes = 0

    def dispatch(self):
        scheduler = self.scheduler
        while tasks := scheduler.admit():
            for task in tasks:
                self.queues[task.worker].append(task)
        self.most_bytes = max(self.most_bytes, scheduler.batch_bytes())

    def work(self):
        """One worker answers its oldest task, or dies and is sent its tasks again."""
        busy = [worker for worker, queue in enumerate(self.queues) if queue]
        assert busy, "the loop waits, and no worker has anything to do"
        worker = self.timing.choice(busy)
        queue = self.queues[worker]
        if self.timing.random() < 0.15:
            unanswered = (task for task, _ in self.scheduler.tasks.values())
            self.queues[worker] = deque(task for task in unanswered if task.worker == worker)
            assert {task.id for task in self.queues[worker]} == {task.id for task in queue}
            return
        task = queue.popleft()
        nbytes = task.size * self.row_bytes
        if task.mode == Mode.PROBE:
            stopped = nbytes >= task.large
            self.scheduler.sized(Sized(task.id, nbytes, True, stopped, self.timing.random() < 0.5))
            if not stopped:
                queue.appendleft(task._replace(mode=Mode.WHOLE))
            return
        for key in task.keys:
            assert key not in self.loaded_by, "a sample was loaded twice"
            self.loaded_by[key] = worker
        if self.bad.intersection(task.keys):
            self.scheduler.done(Done(task.id, None, failure=FAILURE))
        else:
            done = Done(task.id, task.keys, nbytes, in_place=self.splits)
            seconds = self.task_seconds * self.timing.uniform(0.5, 2)
            self.scheduler.done(done._replace(seconds=seconds))

    def next(self):
        scheduler = self.scheduler
        scheduler.refill(1)
        scheduler.ask()
        self.dispatch()
        while (batch := scheduler.ready()) is None:
            self.clock += 1
            self.policy.on_idle([w for w, queue in enumerate(self.queues) if not queue], 1)
            self.work()
            self.dispatch()
        if self.policy.saves_memory():
            self.policy.on_large_delivered(self.clock, scheduler.spare_bytes())
            config = self.policy.config
            assert self.policy.depth() <= config.prefetch * config.workers + config.counts_held
        scheduler.take(batch)
        parts = [done.serialized for _, done in sorted(batch.results.items())]
        if None in parts:
            return batch.index_batch.number, FAILURE
        scheduler.hold()
        self.held += 1
        return batch.index_batch.number, [key for part in parts for key in part]

    def run(self):
        delivered = []
        self.scheduler.refill()
        self.dispatch()
        for _ in self.batches:
            delivered.append(self.next())
            while self.held > 1 and not self.hoards:
                self.held -= 1
                self.scheduler.release()
            if self.policy.should_dispatch(self.scheduler.admitted()):
                self.dispatch()
            while any(self.queues) and self.timing.random() < 0.7:  # The training step.
                self.work()
                self.dispatch()
        return delivered


@pytest.mark.parametrize("block", range(4))
@pytest.mark.many_cases
def test_every_sample_comes_once_in_order_and_within_budget(block):
    for seed in range(500 * block, 500 * (block + 1)):
        run = Simulation(random.Random(seed), random.Random(-seed))
        delivered = run.run()
        expected = [
            (number, FAILURE if run.bad.intersection(keys) else keys)
            for number, keys in enumerate(run.batches)
        ]
        assert (delivered if run.in_order else sorted(delivered)) == expected, seed
        assert run.splits or all(
            worker == key // run.rows % len(run.queues)
            for key, worker in run.loaded_by.items()
            if run.in_order
        ), seed
        assert not run.scheduler.pending() and not run.scheduler.tasks, seed
        # The batch that the loop waits for is always loaded, beside the one that it holds.
        assert run.most_bytes <= max(run.budget.limit, run.batch_bytes) + run.batch_bytes, seed
        if run.budget.limit >= 2 * run.batch_bytes and not run.bad:
            assert run.most_bytes <= run.budget.limit, seed


def test_who_loads_a_sample_never_depends_on_timing():
    for seed in range(500):
        runs = [Simulation(random.Random(seed), random.Random(timing)) for timing in range(3)]
        if runs[0].in_order:
            for run in runs:
                run.run()
            assert runs[0].loaded_by == runs[1].loaded_by == runs[2].loaded_by, seed


def split_epoch(workers, rows, batch_bytes, batches):
    config = PrefetchConfig(workers, 2, splits=True, in_place=True, counts_held=True)
    policy = PrefetchPolicy(config, PrefetchHistory())
    scheduler = schedule(policy, Budget(1 << 50), [list(range(rows))] * batches)
    scheduler.presume(batch_bytes)
    scheduler.refill(batches)
    return scheduler


@pytest.mark.parametrize("workers", [2, 3, 4, 6, 8, 16])
@pytest.mark.many_cases
def test_every_worker_has_a_task_and_an_equal_share_whatever_the_batch_size(workers):
    for rows, batch_bytes in itertools.product([*range(1, 12), 20], [20 * MB, 50 * MB, 500 * MB]):
        scheduler = split_epoch(workers, rows, batch_bytes, 480)
        scheduler.hold()
        samples = Counter()
        while scheduler.pending():
            while scheduler.admit():
                pass
            tasks = [task for task, _ in scheduler.tasks.values()]
            if scheduler.queued():
                assert len({task.worker for task in tasks}) == workers, (rows, batch_bytes)
            for task in (task for task in tasks if task.batch == tasks[0].batch):
                samples[task.worker] += len(task.keys)
                scheduler.done(Done(task.id, task.keys, batch_bytes, in_place=True))
            scheduler.take(scheduler.ready())
        assert max(samples.values()) <= 1.05 * 480 * rows / workers, (rows, batch_bytes)


@pytest.mark.parametrize(("batch_bytes", "in_flight"), [(40 * MB, 2), (300 * MB, 1)])
def test_a_worker_that_is_done_with_its_half_goes_on_unless_batches_are_huge(
    batch_bytes, in_flight
):
    scheduler = split_epoch(2, 64, batch_bytes, 10)
    scheduler.hold()
    while scheduler.admit():
        pass
    assert len({task.batch for task, _ in scheduler.tasks.values()}) == in_flight


def batches_until_more_are_wanted(idle_seconds_of, is_uneven=False):
    """Each batch takes a second on four workers."""
    idleness = IdleTime(4)
    for batch in range(500):
        for worker in range(4):
            idleness.add([worker], idle_seconds_of(batch, worker))
        if idleness.is_excessive(float(batch), is_uneven):
            return batch
    return None


def test_more_batches_are_wanted_only_where_they_would_help():
    until = batches_until_more_are_wanted
    assert until(lambda batch, worker: 0.03) is None
    assert until(lambda batch, worker: 0.9 * (batch == 0)) is None, "start-up"
    assert until(lambda batch, worker: 0.2 * (worker != 0)) is None, "one slow core"
    assert until(lambda batch, worker: 0.3 * (worker % 2 == batch // 8 % 2)) is None, "noisy host"
    assert until(lambda batch, worker: 0.4 * (worker != batch % 4)) <= 4
    assert until(lambda batch, worker: 0.9 * (worker != 0) * (batch >= 100)) <= 104
    assert until(lambda batch, worker: 0.04, is_uneven=True) <= 32
