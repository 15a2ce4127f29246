import ctypes
import itertools
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from vkpass import UsageError, workers
from vkpass.workers import Failure, Pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


def results(pool, tasks):
    return [outcome.result for outcome in sorted(pool.run(tasks), key=lambda o: o.index)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def ends(pid):
    deadline = time.monotonic() + 20
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running(pid)


def spin():
    while True:
        time.sleep(0.01)


def segfault():
    ctypes.string_at(0)


def exhaust_memory():
    raise MemoryError


FAULTS = {
    "hang": (spin, "hang", "did not finish in 2 s", "in spin"),
    "segfault": (segfault, "process-died", "SIGSEGV", "in segfault"),
    "abort": (os.abort, "process-died", "SIGABRT", ""),
    "hard exit": (lambda: os._exit(0), "process-died", "exited with code 0", ""),
    "exit": (lambda: sys.exit(4), "process-died", "exit(4)", ""),
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "process-died", "memory", ""),
    "memory": (exhaust_memory, "process-died", "out of memory", "exhaust_memory"),
    "raises": (lambda: 1 / 0, "internal-error", "ZeroDivisionError", "1 / 0"),
    "unpicklable": (threading.Lock, "internal-error", "cannot be sent", ""),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_task_fails_alone(name):
    fault, kind, message, stack = FAULTS[name]
    timeout = 2 if name == "hang" else None
    with Pool(lambda n: fault() if n == 1 else n, timeout=timeout) as pool:
        first, failure, last = results(pool, range(3))
    assert (first, last) == (0, 2)
    assert failure.kind == kind
    assert message in failure.message
    assert stack in failure.stack
    assert not failure.finding().verdict.clean
    assert not multiprocessing.active_children()


def test_workers_are_reused_across_runs_and_work_is_never_pickled():
    lock = threading.Lock()
    with Pool(lambda _: lock and os.getpid(), jobs=2) as pool:
        pids = {*results(pool, range(6)), *results(pool, range(6))}
    assert len(pids) == 2
    assert not any(map(is_running, pids))


def test_a_worker_that_died_while_idle_costs_no_task():
    with Pool(lambda _: os.getpid()) as pool:
        [pid] = results(pool, [0])
        os.kill(pid, signal.SIGKILL)
        assert ends(pid)
        assert isinstance(results(pool, [0])[0], int)


def new_pages(size):
    """malloc could hand out pages that earlier tests freed, and that are still resident."""
    pages = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE)
    for start in range(0, size, mmap.PAGESIZE):
        pages[start] = 1
    return pages


def test_a_task_past_the_memory_limit_is_stopped():
    def work(size):
        with new_pages(size):
            return spin() if size else "fine"

    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    with Pool(work, memory=resident + 2**25, timeout=60) as pool:
        failure, fine = results(pool, [2**29 + resident // 2, 0])
    assert "GiB of memory" in failure.message
    assert fine == "fine"


def test_a_worker_that_leaks_is_replaced(monkeypatch):
    monkeypatch.setattr(workers, "MAX_GROWTH", 2**24)
    leaked = []
    with Pool(lambda size: leaked.append(new_pages(size)) or os.getpid()) as pool:
        first, leaking, last = results(pool, [0, 2**26, 0])
    assert first == leaking != last


def test_warming_up_is_not_timed():
    with Pool(abs, timeout=1, warm_up=lambda: time.sleep(1.5)) as pool:
        assert results(pool, [-1]) == [1]


def test_a_worker_computes_after_its_parent_used_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        total = torch.ones(2**20).mul(2).sum().item()
        with Pool(lambda _: torch.ones(2**20).mul(2).sum().item(), timeout=30) as pool:
            assert results(pool, [0]) == [total]
    finally:
        torch.set_num_threads(threads)


def test_tasks_are_taken_lazily_and_an_interrupt_keeps_what_finished():
    def work(n):
        if n == 3:
            os.kill(os.getppid(), signal.SIGINT)
            spin()
        return n

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    done = []
    try:
        with pytest.raises(KeyboardInterrupt), Pool(work) as pool:
            for outcome in pool.run(itertools.count()):
                done.append(outcome.result)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert done == [0, 1, 2]
    assert not multiprocessing.active_children()


def test_what_a_task_started_ends_with_the_pool():
    with Pool(lambda _: subprocess.Popen(["sleep", "100"]).pid) as pool:
        [pid] = results(pool, [0])
    assert ends(pid)


def test_a_busy_worker_ends_when_its_parent_is_killed():
    program = (
        "import os, time; from vkpass.workers import Pool\n"
        "list(Pool(lambda _: (print(os.getpid()), time.sleep(100))).run([0]))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        pid = int(parent.stderr.readline())
        parent.kill()
    assert ends(pid)


@pytest.mark.parametrize("start", ["spawn", "inline"])
def test_the_other_ways_to_start(start):
    with Pool(abs, start=start) as pool:
        good, bad = results(pool, [-2, "text"])
    assert good == 2
    assert isinstance(bad, Failure)


def test_spawning_leaves_the_users_script_and_start_method_alone(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing\n"
        "from vkpass.workers import Pool\n"
        "with Pool(abs, start='spawn') as pool:\n"
        "    print([outcome.result for outcome in pool.run([-2])])\n"
        "multiprocessing.set_start_method('spawn')\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[2]\n", "")


@pytest.mark.parametrize("options", [{"jobs": 0}, {"jobs": 1.5}, {"timeout": -1}])
def test_bad_limits_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Pool(abs, **options)


def test_jobs_run_at_the_same_time():
    meeting = multiprocessing.get_context("fork").Barrier(2)
    with Pool(lambda _: meeting.wait(60), jobs=2) as pool:
        assert sorted(results(pool, range(2))) == [0, 1]
