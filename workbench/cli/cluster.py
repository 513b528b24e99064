"""Runs a sweep's points on the workers of a Dask scheduler, and brings their folders home."""

import hashlib
import io
import os
import shutil
import socket
import tarfile
import tempfile
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.cli.batch import device_lock, run_notebook
from workbench.common.errors import InputError, RunError, first_line
from workbench.common.files import cache_folder, write_atomically
from workbench.reports.runs.record import is_complete

CONNECT_SECONDS, TRANSFER_SECONDS, POLL_SECONDS, MAX_LOSSES = 10, 1800, 0.2, 3
Points = Mapping[str, Mapping[str, Any]]  # parameters, by the name of their folder


class _Result(NamedTuple):
    archive: bytes | None  # of the run folder, if the run got as far as making one
    error: str


class _Job(NamedTuple):
    number: int  # of its group
    worker: str
    future: Any


def run_on_cluster(address: str, notebook: str, groups: Sequence[Points], out: Path) -> Iterator[tuple[str, str]]:
    """Yield each point's name and its error, if any, once its folder is in `out`. A group stays on one machine.

    Dask would give a machine as many points as it has threads, and they would spoil each other's times. So this hands
    out the groups itself.
    """
    source = Path(notebook).read_bytes() if notebook.endswith(".ipynb") else None
    store = hashlib.sha256(f"{socket.gethostname()} {out.resolve()}".encode()).hexdigest()[:16]
    waiting, running, losses, has_waited = deque(range(len(groups))), dict[str, _Job](), Counter[int](), False
    with _connect(address) as client:
        while waiting or running:
            workers = _workers(client)
            if not workers and not has_waited:
                print(f"Waiting for a worker to join {address}", flush=True)
            has_waited = not workers
            for host, job in list(running.items()):
                group, is_lost = groups[job.number], job.worker not in workers
                if not is_lost and not job.future.done():
                    continue
                del running[host]
                if not is_lost and (results := _results(job.future, host)) is not None:
                    yield from ((name, _unpack(results[name], out / name)) for name in group)
                    client.run(_forget, store, list(group), workers=[job.worker], on_error="ignore")
                    continue
                job.future.cancel()
                losses[job.number] += 1
                if losses[job.number] < MAX_LOSSES:
                    print(f"The worker on {host} was lost; trying {', '.join(group)} again", flush=True)
                    waiting.appendleft(job.number)
                else:
                    yield from ((name, f"{MAX_LOSSES} workers were lost while they ran it") for name in group)
            for worker, host in workers.items():
                if waiting and host not in running:
                    group = groups[number := waiting.popleft()]
                    print(f"== On {host}: {', '.join(group)}", flush=True)
                    work = _Work(Path(notebook).name, source, {name: dict(each) for name, each in group.items()}, store)
                    running[host] = _Job(number, worker, client.submit(work.run, workers=[worker], pure=False))
            time.sleep(POLL_SECONDS)


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask; install the extra `cluster`, or `pip install distributed`") from None
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"--scheduler: no Dask scheduler answers at {address}: {first_line(error)}") from error


def _workers(client: Any) -> dict[str, str]:
    """Return each worker's host, by its address."""
    try:
        if client.status == "running":
            return {address: each["host"] for address, each in client.scheduler_info(n_workers=-1)["workers"].items()}
    except OSError:
        pass
    raise RunError("the scheduler was lost; the same command goes on from the points that came home")


def _results(future: Any, host: str) -> dict[str, _Result] | None:
    """Return None if the worker was lost before its results arrived."""
    import distributed

    try:
        return future.result(timeout=TRANSFER_SECONDS)
    except (TimeoutError, distributed.KilledWorker):
        return None
    except Exception as error:  # such as a worker without the workbench, where every other point would fail too
        raise RunError(f"the worker on {host} cannot run a point: {first_line(error)}") from error


def _unpack(result: _Result, folder: Path) -> str:
    if result.archive is not None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as draft:
            with tarfile.open(fileobj=io.BytesIO(result.archive)) as archive:
                archive.extractall(draft, filter="data")
            if folder.exists():  # an unfinished attempt, whose trials may be worth keeping
                folder.rename(folder.with_name(f"{folder.name}-unfinished_{uuid.uuid4().hex[:4]}"))
            Path(draft, "run").rename(folder)
    return result.error


class _Work:
    """A group of points, as a worker gets it. Its folders stay there until they are home, so that a retry resumes."""

    def __init__(self, notebook: str, source: bytes | None, points: Points, store: str) -> None:
        self._notebook, self._source, self._points, self._store = notebook, source, points, store

    def run(self) -> dict[str, _Result]:
        import dask

        # Dask starts its workers with settings for malloc and for threads that would change what is timed.
        for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
            if os.environ.get(name) == str(value):
                del os.environ[name]
        notebook, results = self._notebook, {}
        with tempfile.TemporaryDirectory() as scratch:
            if self._source is not None:
                write_atomically(Path(notebook := f"{scratch}/{notebook}"), self._source)
            for name, values in self._points.items():
                folder, error = _folder(self._store, name), ""
                try:
                    with device_lock(values):
                        if not is_complete(folder):
                            run_notebook(notebook, {**values, "out": str(folder)})
                except (InputError, RunError) as failure:
                    error = str(failure)
                results[name] = _Result(_packed(folder) if folder.exists() else None, error)
        return results


def _folder(store: str, name: str) -> Path:
    return cache_folder() / "sweeps" / f"{store}-{name}"


def _packed(folder: Path) -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add(folder, "run")
    return data.getvalue()


def _forget(store: str, names: Sequence[str]) -> None:
    for name in names:
        shutil.rmtree(_folder(store, name), ignore_errors=True)
