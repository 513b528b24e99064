import subprocess
import sys
from pathlib import Path

import torch

from workbench.checking import relative_error
from workbench.compiler.build import build
from workbench.compiler.plan import make_plan
from workbench.models.importing import export, import_program
from workbench.models.model import torch_outputs
from workbench.search.tasks import extract_tasks
from workbench.targets import resolve_target

ROOT = Path(__file__).parents[1]
WORKBENCH = str(Path(sys.executable).with_name("workbench"))


class Function(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def plan_of(module, *inputs, threads=1, target=None, dtype="float32"):
    return make_plan(import_program(export(module.eval(), inputs)), resolve_target(target, threads), dtype)


def families(plan):
    return [plan.kernels[site.kernel].family for site in plan.sites]


def error_of(plan, module, *inputs, schedules=None):
    arrays = [tensor.numpy() for tensor in inputs]
    return relative_error(build(plan, schedules).run(*arrays), torch_outputs(module, arrays))


def assert_matches_torch(module, *inputs, threads=2):
    plan = plan_of(module, *inputs, threads=threads)
    assert error_of(plan, module, *inputs) < 1e-4
    return plan


def dense_tasks(rows=24, columns=32, depth=16):
    return extract_tasks(plan_of(torch.nn.Linear(depth, columns), torch.randn(rows, depth)))


def workbench(*arguments, cwd):
    return subprocess.run([WORKBENCH, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
