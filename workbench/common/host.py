"""Facts about the machine and the installation that runs the workbench, and a way to call its programs."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from workbench.common.errors import RunError, first_line

SYSTEM = Path("/")
PACKAGES = ("tvm-workbench", "apache-tvm", "apache-tvm-ffi", "torch", "onnxruntime", "openvino", "numpy")
TOOL_SECONDS = 600


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cpus() -> list[int]:
    """Return one usable CPU of each physical core. Two hyperthreads share one core's vector units."""
    cores: dict[str, int] = {}
    for cpu in usable_cpus():
        cores.setdefault(_text(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu), cpu)
    return list(cores.values())


def move_to(cpu: int) -> None:
    """Put the calling thread on this CPU, and leave the system free to move it again."""
    if hasattr(os, "sched_setaffinity") and cpu in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, [cpu])
        os.sched_setaffinity(0, allowed)


def core_count() -> int:
    """Return the number of physical cores that this process may use, within its container's quota."""
    return max(int(min([len(physical_cpus()), *_quotas()])), 1)


def _quotas() -> Iterator[float]:
    """Yield the CPU quota of each control group (version 1 or 2) that holds this process."""
    for line in _text("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if not controllers or "cpu" in controllers.split(",") else ():
            folder = f"sys/fs/cgroup/{controllers}{group}"
            old = f"{_text(f'{folder}/cpu.cfs_quota_us')} {_text(f'{folder}/cpu.cfs_period_us')}"
            if found := re.fullmatch(r"(\d+) (\d+)", _text(f"{folder}/cpu.max") or old):
                yield int(found[1]) / int(found[2])


def cpu_flags() -> set[str]:
    """Return the CPU's features. The kernel or a virtual machine may hide some that this model normally has."""
    return set(_cpu_info("(?:flags|Features)").split())


def cache_bytes(level: int) -> int | None:
    """Return the size of a core's data cache, where Linux tells it."""
    return int(size[1]) * 1024 if (size := re.fullmatch(r"(\d+)K", _cache_fact(level, "size"))) else None


def cache_ways(level: int) -> int:
    """Return how many lines one set of a data cache holds, or 0 if Linux does not tell."""
    return int(_cache_fact(level, "ways_of_associativity") or 0)


def _cache_fact(level: int, name: str) -> str:
    for index in range(4):
        folder = f"sys/devices/system/cpu/cpu{usable_cpus()[0]}/cache/index{index}"
        if _text(f"{folder}/level") == str(level) and _text(f"{folder}/type") != "Instruction":
            return _text(f"{folder}/{name}")
    return ""


def _cpu_info(key: str) -> str:
    return found[1] if (found := re.search(rf"^{key}\s*: (.*)", _text("proc/cpuinfo"), re.MULTILINE)) else ""


def _text(path: str) -> str:
    try:
        return (SYSTEM / path).read_text().strip()
    except OSError:
        return ""


def find_tool(*names: str) -> str | None:
    """Return the path of the first of these programs. It looks in the environment too, even if that is not active."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def run_tool(name: str, *arguments: str | Path, folder: Path, stdin: str = "", seconds: float = TOOL_SECONDS) -> str:
    """Run a program in a folder, and return what it printed. If it fails, raise RunError with its first error."""
    if not (tool := find_tool(name)):
        raise RunError(f"{name} is missing; `make env` installs it with conda, as do LLVM's packages")
    done = subprocess.run([tool, *arguments], cwd=folder, input=stdin, capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        errors = re.findall(r"^(?:E:|ERROR|.*error|.*fatal).*", done.stderr, re.MULTILINE)
        raise RunError(f"{Path(name).name} failed: {first_line(errors[0] if errors else done.stderr)}")
    return done.stdout


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def machine() -> dict[str, str | int]:
    flags = cpu_flags()
    return {
        "cpu": _cpu_info("model name") or platform.machine(),
        "vectors": next((name for name in ("avx512f", "avx2", "avx") if name in flags), ""),
        "cores": core_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }
