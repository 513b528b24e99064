"""The notebooks, each with the declaration of its parameters."""

from workbench.common.errors import InputError
from workbench.common.shipped import notebook_path
from workbench.common.validation import nearest
from workbench.reports.parameters import declarations
from workbench.reports.parameters.declarations import Common, NetworkBenchmark, OneModel, Tuning
from workbench.reports.parameters.own_notebooks import own_declarations, parameter_comments


def declared_by(notebook: str, *like: type[Common]) -> type[Common]:
    """Declare parameters from a notebook's parameters cell. A name that `like` declares keeps its type."""
    return own_declarations(notebook_path(notebook), [*like, OneModel, NetworkBenchmark])


NOTEBOOKS: dict[str, type[Common]] = {
    "tuning": Tuning,
    "network_benchmark": NetworkBenchmark,
    "vm_profiler": declarations.VmProfiler,
    "decoding": declarations.Decoding,
    "texture_conv2d": declarations.TextureConv2d,
    "hvx_elementwise": declarations.HvxElementwise,
    "compiler_passes": declared_by("compiler_passes"),
    "kernel_lab": declared_by("kernel_lab", Tuning),
    "compare": declarations.Compare,
}


def declarations_of(notebook: str) -> type[Common]:
    if notebook not in NOTEBOOKS:
        raise InputError(f"unknown notebook {notebook!r}; the nearest is {nearest(notebook, list(NOTEBOOKS))!r}")
    return NOTEBOOKS[notebook]


def meanings_of(notebook: str) -> dict[str, str]:
    """Return what each parameter means, from the comments in the notebook's parameters cell."""
    groups = parameter_comments(notebook_path(notebook)).values()
    return {name: meaning for group in groups for name, meaning in group.items()}
