"""TVM's pools of threads, and what keeps programs usable as Python's threads come and go and the process forks.

TVM gives a pool to each thread that runs a parallel kernel. It cannot resize one. The workers spin for a long time
after their owner has ended, and a forked child waits for ever for workers that it does not have. TVM has no function
that fixes this, so `_Pool.resize` writes to the fields that its `src/runtime/thread_pool.cc` declares.
"""

import ctypes
import os
import threading
import weakref
from ctypes import c_bool, c_char, c_int, c_int8, c_size_t, c_void_p
from typing import Any

import tvm
from tvm_ffi import libinfo

from workbench.common.errors import RunError
from workbench.common.host import usable_cpus

SHARE_ALL_CORES = -3  # a mode of the pool
PATIENCE_SECONDS = 0.1
_Line = c_char * 64  # padding
_Task = ctypes.CFUNCTYPE(c_int, c_int, c_void_p, c_void_p)

_runtime = libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
_set_max_concurrency = _runtime["_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"]
_reset_pool = _runtime["_ZN3tvm7runtime9threading15ResetThreadPoolEv"]


class _Queue(ctypes.Structure):
    _fields_ = (
        *(("_0", _Line), ("tasks", c_void_p), ("_1", _Line), ("head", c_int), ("_2", _Line), ("tail", c_int)),
        *(("_3", _Line), ("pending", c_int8), ("_4", _Line), ("exit_now", c_bool)),
    )


class _Pool(ctypes.Structure):
    size: int
    _fields_ = (("size", c_int), ("used", c_int), ("owner_works", c_bool), ("queues", c_size_t), ("end", c_size_t))

    @classmethod
    def own(cls, used: int) -> "_Pool":
        """Find the calling thread's pool. It is thread-local, and lies beside the environment that a task is given."""
        given: list[int] = []

        def note(_number: int, environment: int, _data: Any) -> int:
            given.append(environment)
            return 0

        _runtime.TVMBackendParallelLaunch(_Task(note), None, 1)
        for offset in sorted(range(-256, 256, 8), key=abs):
            pool = cls.from_address(given[0] + offset)
            if 0 < used == pool.used <= pool.size and pool.end - pool.queues == pool.size * ctypes.sizeof(c_void_p):
                return pool
        raise RunError("this build of TVM has a thread pool of another kind; install its wheel, or use threads=1")

    def resize(self, size: int) -> None:
        """Replace the workers. Only the owner may call this, and it counts in `size`."""
        for address in (c_size_t * self.size).from_address(self.queues):
            queue = _Queue.from_address(address)
            queue.exit_now, queue.pending = True, 1  # a spinning worker looks at nothing but `pending`
        self.size = size
        _reset_pool()


class _Owner:
    """It lives as long as its Python thread, and then ends the workers of that thread's pool."""

    def __init__(self, pool: _Pool) -> None:
        self.pool = pool
        weakref.finalize(self, self._end, pool, threading.get_ident())

    @staticmethod
    def _end(pool: _Pool, thread: int) -> None:
        if threading.get_ident() == thread:  # an exit and a fork also drop what other threads hold
            pool.resize(1)


_own = threading.local()


def use_threads(threads: int) -> None:
    """Give the calling thread's kernels this many threads.

    Left alone, TVM uses half the cores, and pins threads outside the process's CPU mask.
    """
    if getattr(_own, "threads", None) == threads:  # configuring costs as much as a small model's call
        return
    if threads == 1:
        _set_max_concurrency(1)  # kernels then need no pool
    else:
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        cpus = usable_cpus()
        places = [str(cpus[number % len(cpus)]) for number in range(max(threads, len(cpus)))]
        configure = tvm.get_global_func("runtime.config_threadpool")
        configure(SHARE_ALL_CORES, threads, places)
        if not hasattr(_own, "owner"):
            _own.owner = _Owner(_Pool.own(tvm.get_global_func("runtime.NumThreads")()))
        if _own.owner.pool.size < threads:
            _own.owner.pool.resize(len(places))
            configure(SHARE_ALL_CORES, threads, places)
    _own.threads = threads


_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_making = threading.RLock()  # guards the set


def fork_safe_lock() -> Any:
    """Make a lock that a fork waits for, so that a child never finds it held by a thread that is gone."""
    with _making:
        _locks.add(lock := threading.RLock())
    return lock


def _take_all_locks() -> set[Any]:
    """Take every lock. Its holder may be waiting for one that we hold, so on a timeout we release all and retry."""
    held, patience = set[Any](), PATIENCE_SECONDS
    while True:
        with _making:
            lock = next((each for each in (*_locks, _making) if each not in held), None)
        if lock is None:
            return held
        if not lock.acquire(timeout=patience):
            patience *= 2  # or threads that make long calls in turn could keep it out for ever
            while held:
                held.pop().release()
            lock.acquire()
        held.add(lock)


def _before_fork() -> None:
    """Parent and child each start new workers at their next call."""
    _own.held = _take_all_locks()
    if hasattr(_own, "owner"):
        _own.owner.pool.resize(1)
        _own.threads = None


def _after_fork() -> None:
    for lock in vars(_own).pop("held", ()):
        lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
