"""Facts about the machine and the installation that runs the workbench."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

SYSTEM = Path("/")
PACKAGES = ("tvm-workbench", "apache-tvm", "apache-tvm-ffi", "torch", "onnxruntime", "openvino", "numpy")


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cpus() -> list[int]:
    """One usable CPU of each physical core. Two hyperthreads share one core's vector units."""
    cores: dict[str, int] = {}
    for cpu in usable_cpus():
        cores.setdefault(_text(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu), cpu)
    return list(cores.values())


def move_to(cpu: int) -> None:
    """Puts the calling thread on this CPU, and leaves the system free to move it again."""
    if hasattr(os, "sched_setaffinity") and cpu in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, [cpu])
        os.sched_setaffinity(0, allowed)


def core_count() -> int:
    """The physical cores that this process may use, within its container's quota."""
    return max(int(min([len(physical_cpus()), *_quotas()])), 1)


def _quotas() -> Iterator[float]:
    """In CPUs, of each control group that holds this process, in either version of them."""
    for line in _text("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if not controllers or "cpu" in controllers.split(",") else ():
            folder = f"sys/fs/cgroup/{controllers}{group}"
            old = f"{_text(f'{folder}/cpu.cfs_quota_us')} {_text(f'{folder}/cpu.cfs_period_us')}"
            if found := re.fullmatch(r"(\d+) (\d+)", _text(f"{folder}/cpu.max") or old):
                yield int(found[1]) / int(found[2])


def cpu_flags() -> set[str]:
    """What an x86 or ARM CPU offers. The kernel or a virtual machine may hide what its name promises."""
    return set(_cpu_info("(?:flags|Features)").split())


def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache, where Linux tells it."""
    for index in range(4):
        folder = f"sys/devices/system/cpu/cpu{usable_cpus()[0]}/cache/index{index}"
        size = re.fullmatch(r"(\d+)K", _text(f"{folder}/size"))
        if size and _text(f"{folder}/level") == str(level) and _text(f"{folder}/type") != "Instruction":
            return int(size[1]) * 1024
    return None


def _cpu_info(key: str) -> str:
    return found[1] if (found := re.search(rf"^{key}\s*: (.*)", _text("proc/cpuinfo"), re.MULTILINE)) else ""


def _text(path: str) -> str:
    try:
        return (SYSTEM / path).read_text().strip()
    except OSError:
        return ""


def find_tool(*names: str) -> str | None:
    """The first of these programs, looking in the environment's own folder too: nobody has to activate it."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def machine() -> dict[str, str | int]:
    flags = cpu_flags()
    return {
        "cpu": _cpu_info("model name") or platform.machine(),
        "vectors": next((name for name in ("avx512f", "avx2", "avx") if name in flags), ""),
        "cores": core_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }
