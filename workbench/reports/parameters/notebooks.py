"""The notebooks, each with the declaration of its parameters."""

from collections.abc import Iterable

from workbench.common.errors import InputError
from workbench.common.shipped import notebook_path
from workbench.common.validation import nearest
from workbench.lab.devices.options import Devices
from workbench.lab.search.options import BayesianOptions
from workbench.reports.parameters.declarations import (
    Common,
    Compare,
    Decoding,
    HvxElementwise,
    NetworkBenchmark,
    OneModel,
    TextureConv2d,
    Tuning,
    VmProfiler,
)
from workbench.reports.parameters.own_notebooks import own_declarations


def declared_by(notebook: str, *like: type[Common]) -> type[Common]:
    """From its own parameters cell. A name that other notebooks have means the same here."""
    return own_declarations(notebook_path(notebook), [*like, OneModel, NetworkBenchmark])


NOTEBOOKS: dict[str, type[Common]] = {
    "tuning": Tuning,
    "network_benchmark": NetworkBenchmark,
    "vm_profiler": VmProfiler,
    "decoding": Decoding,
    "texture_conv2d": TextureConv2d,
    "hvx_elementwise": HvxElementwise,
    "compiler_passes": declared_by("compiler_passes"),
    "kernel_lab": declared_by("kernel_lab", Tuning),
    "compare": Compare,
}


def declarations_of(notebook: str) -> type[Common]:
    if notebook not in NOTEBOOKS:
        raise InputError(f"unknown notebook {notebook!r}; the nearest is {nearest(notebook, list(NOTEBOOKS))!r}")
    return NOTEBOOKS[notebook]


# A form folds these away. Any other parameter is one of the few that it shows first.
GROUPS = {
    "The model's size and weights": "pretrained batch input_size sequence_length input_shapes shrink",
    "Search": "minutes repeats algorithms space start population",
    "Bayesian search": " ".join(BayesianOptions.model_fields),
    "Tuning records": "records any_target pretuned history",
    "Code generation": "memory_scopes architectures auto_vectorise alignments may_alias",
    "Measuring": "peers rounds flush_cache run_networks emulate per_layer top clock_ghz tolerance fail_on_regression",
    "Remote and OpenCL devices": " ".join(Devices.model_fields),
    "The run": "tag out seed",
}


def grouped(names: Iterable[str]) -> dict[str, list[str]]:
    """By the title of their group, after those that have none."""
    titles = {name: title for title, members in GROUPS.items() for name in members.split()}
    groups: dict[str, list[str]] = {title: [] for title in ("", *GROUPS)}
    for name in names:
        groups[titles.get(name, "")].append(name)
    return {title: members for title, members in groups.items() if members}
