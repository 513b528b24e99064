"""The package's shape: what may import what, and which modules own a job."""

import ast
import graphlib
import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT

import workbench

PARTS = ["common", "runtime", "compiler", "frontend", "lab", "reports", "studies", "cli"]  # each uses only earlier ones
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "workbench").rglob("*.py")
}


def imported_names(source):
    """By statements at any depth, and by strings that spell a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("workbench.") and node.value in MODULES:
            yield node.value


NAMES = {module: set(imported_names(path.read_text())) for module, path in MODULES.items() if module != "workbench"}
IMPORTS = {
    module: {name if name in MODULES else name.rpartition(".")[0] for name in names} & set(MODULES) - {module}
    for module, names in NAMES.items()
}


def rank(module):
    return len(PARTS) if module == "workbench" else PARTS.index(module.split(".")[1])


def test_a_part_imports_only_those_before_it():
    assert {module.split(".")[1] for module in IMPORTS} == set(PARTS)
    assert [(module, used) for module in IMPORTS for used in IMPORTS[module] if rank(used) > rank(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(IMPORTS)


@pytest.mark.parametrize("step", ["planning.make_plan", "build.build", "cache.cached"])
def test_one_module_takes_a_model_through_the_compiler(step):
    users = {module for module, names in NAMES.items() if f"workbench.compiler.{step}" in names}
    assert {each for each in users if not each.startswith("workbench.compiler.")} == {"workbench.frontend.compiling"}


def test_private_names_of_other_packages_stand_in_modules_of_their_own():
    private = re.compile(r"^(torch|transformers|ipykernel|IPython|papermill)(?!\.ops\.)(\.\w+)*\._[a-zA-Z]")
    for module, path in MODULES.items():
        nodes = ast.walk(ast.parse(path.read_text()))
        attributes = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        found = list(filter(private.match, [*NAMES.get(module, ()), *attributes]))
        assert module.endswith("_internals") or not found, module


def test_the_tests_mirror_the_package():
    assert {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")} == set(PARTS)


def test_reports_and_the_command_line_need_no_tvm():
    modules = ", ".join(module for module in MODULES if module.startswith("workbench.reports."))
    script = f"import sys, workbench.cli, {modules}; assert not {{'tvm', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_imports_only_documented_names(path):
    documented = {f"workbench.{name}" for name in workbench.__all__}
    for row in re.findall(r"^\| `(workbench[\w.]*)` \| (.*?) \|", (ROOT / "docs/python.md").read_text(), re.MULTILINE):
        documented |= {f"{row[0]}.{name}" for name in re.findall(r"`(\w+)`", row[1])}
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    used = {name for cell in cells for name in imported_names(cell) if name.startswith("workbench.")}
    assert used - documented == set()


def test_the_manual_names_the_whole_public_interface():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in workbench.__all__ if f"`workbench.{name}`" not in manual] == []
    assert all(getattr(workbench, name).__doc__ for name in workbench.__all__)
