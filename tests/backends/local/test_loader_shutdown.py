"""However a job ends, it leaves no process, thread, descriptor or shared memory."""

import gc
import os
import signal
import sys
import threading
import time
from multiprocessing import resource_tracker

import psutil
import pytest
from loader_kit import (
    MB,
    Calls,
    Numbers,
    all_end,
    descendants,
    everywhere,
    exit_code,
    in_child,
    pid,
    rows,
    trainer,
    under,
    wait_until,
)

# Each trainer below that does not fork pays for a template process of its own.
each_kind_of_start = under("fork", "spawn", "portable", "nofork")


class Stalls(Numbers):
    def __init__(self, tally):
        super().__init__(width=MB // 8)
        self.tally = tally

    def __getitem__(self, index):
        if index >= 8:
            self.tally.add(pid())
            time.sleep(200)
        return super().__getitem__(index)


@each_kind_of_start
@pytest.mark.parametrize("ending", ["ctrl-c", "killed"])
@pytest.mark.slow
def test_a_signalled_trainer_leaves_nothing(load, tally, tmp_path, monkeypatch, capfd, ending):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)

    def train():
        vars(resource_tracker._resource_tracker).update(_fd=None, _pid=None)  # Not pytest's.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            list(load(Stalls(tally)))
        except KeyboardInterrupt:
            sys.exit(130)

    with trainer(train) as process:
        assert wait_until(lambda: len(tally.numbers()) == 2)
        family = descendants(process.pid) | set(tally.numbers())
        mapped = {m.path for one in family for m in psutil.Process(one).memory_maps()}
        inherited = {m.path for m in psutil.Process().memory_maps()}
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
        assert exit_code(process) == (130 if ending == "ctrl-c" else -signal.SIGKILL)
        assert all_end(family)
    assert not [p for p in mapped - inherited if p.startswith("/dev/shm") and os.path.exists(p)]
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    assert "Traceback" not in capfd.readouterr().err


@under("fork", "portable")
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["trainer", "group"])
def test_an_unhandled_sigterm_ends_everything(load, tally, send):
    with trainer(lambda: list(load(Stalls(tally)))) as process:
        assert wait_until(lambda: len(tally.numbers()) == 2)
        family = descendants(process.pid)
        send(process.pid, signal.SIGTERM)
        assert exit_code(process) == -signal.SIGTERM
        assert all_end(family)


@each_kind_of_start
@pytest.mark.slow
def test_a_loader_keeps_working_when_the_trainer_handles_a_signal_to_its_group(load, tally):
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]

    def train():
        for number in numbers:
            signal.signal(number, lambda *_: tally.add(pid()))
        loader, seen = load(Numbers(400, 10_000)), []
        for step, batch in enumerate(loader):
            if step % 10 == 5 and step // 10 < len(numbers):
                os.killpg(0, numbers[step // 10])
                time.sleep(0.05)
            seen += rows([batch])
        assert seen == rows(loader) == list(range(400))
        assert loader.stats().restarts == 0
        assert tally.numbers() == [pid()] * len(numbers)  # No worker saved a checkpoint too.

    in_child(train)


@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit])
def test_a_signal_during_a_fork_is_not_lost(load, ending):
    def end(*_):
        raise ending

    def train():
        signal.signal(signal.SIGTERM, end)
        other = threading.Thread(target=time.sleep, args=(60,), daemon=True)
        other.start()
        senders = [lambda: signal.pthread_kill(other.ident, signal.SIGTERM)]

        def after_fork():
            if senders:
                senders.pop()()
                for _ in range(100):
                    time.sleep(0.01)

        os.register_at_fork(after_in_parent=after_fork)
        loader = load(Numbers())
        with pytest.raises(ending):
            rows(loader)
        assert rows(loader) == list(range(32))

    in_child(train)


def test_an_interrupted_wait_can_be_taken_up_again(load, tmp_path):
    """As in a notebook, whose user stops a cell and runs the loop again."""

    def train():
        def sample(index):
            if index == 12:
                wait_until((tmp_path / "release").exists)
            return Numbers()[index]

        loader = load(Calls(sample), persistent_workers=True)
        batches = iter(loader)
        seen = rows(next(batches) for _ in range(3))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        (tmp_path / "release").touch()
        assert seen + rows(batches) == rows(loader) == list(range(32))

    in_child(train)


@everywhere
@pytest.mark.many_cases
def test_abandoned_iterators_leave_nothing(load):
    def usage():
        return len(descendants()), threading.active_count(), psutil.Process().num_fds()

    def within(limit):
        return all(now <= most for now, most in zip(usage(), limit, strict=True))

    gc.collect()
    before, loader = usage(), load(Numbers(64, 50_000))
    for _ in range(12):
        next(iter(loader))
    assert wait_until(lambda: within((before[0], before[1], before[2] + 8)), 10), (before, usage())
    loader.close()
    assert wait_until(lambda: within(before), 10), (before, usage())


def test_stopped_workers_are_reaped(load):
    before = {child.pid for child in psutil.Process().children()}
    with load(Numbers()) as loader:
        for _ in range(3):
            list(loader)
    assert {child.pid for child in psutil.Process().children()} <= before


def test_a_forked_child_that_exits_leaves_its_parents_loader_alone(load):
    loader = load(Numbers(400, 10_000))
    holder = [iter(loader)]
    first = next(holder[0])

    def drop_everything():
        loader.close()
        holder.clear()
        gc.collect()

    in_child(drop_everything)
    assert rows([first]) + rows(holder[0]) == list(range(400))
    assert loader.stats().restarts == 0


def test_a_loader_used_in_the_parent_works_in_a_forked_child_at_the_same_time(load):
    loader = load(Numbers(200, 30_000), shuffle=True)

    def check():
        for _ in range(3):
            assert sorted(rows(loader)) == list(range(200))

    check()
    with trainer(check) as process:
        check()
        assert exit_code(process) == 0


@each_kind_of_start
@pytest.mark.many_cases
def test_a_loader_works_inside_a_daemon_process(load):
    def sweep_trial():
        assert rows(load(Numbers())) == list(range(32))

    in_child(sweep_trial, daemon=True)


@under("fork", "portable")
def test_an_iterator_in_a_reference_cycle(load):
    def check():
        cycle = [iter(load(Calls(pid, 400)))]
        cycle.append(cycle)
        worker = int(next(cycle[0])[0])
        del cycle
        gc.collect()
        assert all_end([worker])

    in_child(check)
