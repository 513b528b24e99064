"""Pools of threads in long use. They rest on the layout of TVM's, so these tests show when that changes."""

import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
import tvm
from helpers import Function

import workbench
from workbench.runtime.threads import use_threads

FORKING = """
import os, signal, sys, threading
sys.modules["torch"] = None  # TVM would import it, which takes seconds
import numpy as np, workbench
from workbench.runtime.threads import fork_safe_lock

program, lock, taken = workbench.load(sys.argv[1]), fork_safe_lock(), threading.Event()
wanted = program(x := np.ones((64, 256), "float32"))

def hold():
    with lock:
        taken.set()
        for _ in range(50):
            program(x)

def fork(calls):
    if not (child := os.fork()):
        signal.alarm(60)
        with lock:
            sys.exit(7 + sum(not np.array_equal(program(x), wanted) for _ in range(calls)))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), np.array_equal(program(x), wanted), flush=True)

threading.Thread(target=hold).start()
taken.wait()
fork(2), fork(0)
"""


@pytest.fixture(scope="module")
def program():
    return workbench.compile(torch.nn.Linear(256, 256), torch.randn(64, 256), threads=2)


def in_a_thread(function):
    found = []
    (thread := threading.Thread(target=lambda: found.append(function()))).start()
    thread.join()
    return found[0]


def test_a_threads_workers_end_with_it(program):
    wanted, before = program(x := torch.randn(64, 256)), psutil.Process().num_threads()
    assert all(np.array_equal(in_a_thread(lambda: program(x)), wanted) for _ in range(30))
    assert psutil.Process().num_threads() - before < 10  # the system may still be ending the last few


def test_a_pool_grows_to_what_is_asked():
    def granted(threads):
        use_threads(threads)
        return tvm.get_global_func("runtime.NumThreads")()

    asked = [2, os.cpu_count() + 2, 2]
    assert in_a_thread(lambda: list(map(granted, asked))) == asked


def test_folding_constants_does_not_shrink_the_pool(monkeypatch):
    def threads_after_compiling():
        module = Function(lambda m, x: x + m.weight.cumprod(1), weight=torch.nn.Parameter(torch.randn(4, 8)))
        workbench.compile(module, x := torch.randn(4, 8), threads=4, cache=False)(x)
        return tvm.get_global_func("runtime.NumThreads")()

    monkeypatch.setenv("TVM_NUM_THREADS", "2")  # the size at which TVM starts a new thread's pool
    assert in_a_thread(threads_after_compiling) == 4


def test_a_forked_child_gets_the_answer_and_exits_with_its_own_status(program, tmp_path):
    command = [sys.executable, "-c", FORKING, program.export(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["7", "True"] * 2, done.stderr
