"""Fetches QEMU's user-mode emulators, and what ARM programs need to run under one, without root."""

import functools
import shutil
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from workbench.common.errors import RunError
from workbench.common.files import replacing_folder
from workbench.common.host import find_tool, run_tool
from workbench.common.shipped import ARM_ROOT, EMULATORS

ARCHITECTURES = ("hexagon", "aarch64")
ARM_SYSTEM = ("libc6-arm64-cross", "libstdc++6-arm64-cross", "libgcc-s1-arm64-cross")
ARM_RUNTIME = ("libtvm_ffi.so", "libtvm_runtime.so", "libtvm_runtime_extra.so")
REMEDY = "on Debian or Ubuntu run `workbench get-emulators`; elsewhere install qemu-user"
_download = functools.partial(run_tool, seconds=3600)


def find_emulator(architecture: str) -> str | None:
    name = f"qemu-{architecture}"
    return str(EMULATORS / name) if (EMULATORS / name).exists() else find_tool(name, f"{name}-static")


def get_emulators() -> None:
    if all(map(find_emulator, ARCHITECTURES)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        # Newer releases have moved the static programs to qemu-user.
        for package, suffix in (("qemu-user-static", "-static"), ("qemu-user", "")):
            programs = _unpack(Path(scratch, package), package) / "usr" / "bin"
            if all((programs / f"qemu-{name}{suffix}").exists() for name in ARCHITECTURES):
                with replacing_folder(EMULATORS) as draft:
                    for name in ARCHITECTURES:
                        shutil.copy(programs / f"qemu-{name}{suffix}", draft / f"qemu-{name}")
                return
    raise RunError("this system's QEMU packages have no Hexagon emulator; it needs QEMU 6 or later")


def has_arm_runtime() -> bool:
    return all((ARM_ROOT / "lib" / name).exists() for name in ARM_RUNTIME)


def get_arm_runtime() -> None:
    """The C and C++ libraries from the system's packages, and TVM's runtime from its own ARM wheels."""
    if has_arm_runtime():
        return
    shutil.rmtree(ARM_ROOT, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, replacing_folder(ARM_ROOT) as draft:
        system = _unpack(Path(scratch, "system"), *ARM_SYSTEM) / "usr" / "aarch64-linux-gnu" / "lib"
        shutil.copytree(system, draft / "lib", symlinks=True)
        wheels = [f"{name}=={metadata.version(name)}" for name in ("apache-tvm", "apache-tvm-ffi")]
        options = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "--python-version=3.12"]
        _download(sys.executable, "-m", "pip", "download", "--quiet", *options, *wheels, folder=Path(scratch))
        for path in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    if Path(name).name in ARM_RUNTIME:
                        (draft / "lib" / Path(name).name).write_bytes(wheel.read(name))


def _unpack(folder: Path, *packages: str) -> Path:
    if not shutil.which("apt-get"):
        raise RunError("emulators can be fetched only on Debian and Ubuntu; elsewhere install qemu-user")
    (folder / "lists" / "partial").mkdir(parents=True)
    try:
        _download("apt-get", "download", *packages, folder=folder)
    except RunError:  # the system's package lists are missing or stale, and only root may update those
        private = ["apt-get", "-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}"]
        _download(*private, "update", folder=folder)
        _download(*private, "download", *packages, folder=folder)
    for archive in folder.glob("*.deb"):
        run_tool("dpkg", "--extract", archive, "files", folder=folder)
    return folder / "files"
