"""Each notebook through plain papermill, on its quick parameters with a small model. All test processes share them."""

import json
import re

import filelock
import nbformat
import pandas as pd
import torch
from helpers import ROOT, papermill
from torch import nn

from workbench.reports.runs.record import is_complete

HOSTILE_TAG = "<script>document.title='ran'</script> {x} $a_$"
MLP = {"model": "multilayer_perceptron", "threads": 2}
SMALLER = {
    "tuning": MLP | {"trials": 20, "rounds": 5},
    "vm_profiler": MLP | {"dtype": "float16", "against": "unbound,onnxruntime,float32,one_thread,untuned", "rounds": 6},
    "network_benchmark": {"model": "multilayer_perceptron,no_such_network", "without": "winograd,fusion", "rounds": 3},
    "decoding": {
        "dtype": "int8",
        "runtimes": "workbench",
        "sequence_length": 1,
        "contexts": 1,
        "rounds": 3,
        "threads": 1,
    },
    "precision": {"dtype": "float32,int8_grouped,int4", "trials": 0, "batch": 8, "rounds": 3, "threads": 1},
    "texture_conv2d": {"model": "vgg16_3x3", "shrink": 8, "trials": 3, "rounds": 6},
    "hvx_elementwise": {"vectors": 2048, "auto_vectorise": False, "schedules": "default,vectorised", "rounds": 3},
    "compiler_passes": {"model": "m.pt2", "without": "fusion", "rounds": 3},
    "kernel_lab": {"rows": 24, "columns": 128, "depth": 128, "sizes": 32, "trials": 3, "rounds": 3},
    "compare": {"runs": "own,stock", "logs": "gpus.log,outputs/tuning"},
}


def run_cells(values, strategies=""):
    """Run the tuning notebook's cells in this process, with its cell for the user's own strategies filled in."""
    names = {}
    for cell in nbformat.read(ROOT / "notebooks" / "tuning.ipynb", as_version=4).cells:
        if cell.cell_type == "code":
            exec(strategies if strategies and "extra_strategies = {}" in cell.source else cell.source, names)
        if "parameters" in cell.metadata.get("tags", []):
            names |= values
    return names["run"].folder


def small_model(home):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)).eval()
    torch.export.save(torch.export.export(module, (torch.randn(1, 3, 12, 12),)), home / "m.pt2")


def runs_and_logs(home):
    """Two runs that differ in `space` and `rounds`, and a log of one workload on two GPUs."""
    quick_run("tuning", home)
    for name, space, rounds in (("own", "workbench", 6), ("stock", "stock", 7)):
        given = {"model": "dense:64x64x64", "threads": 1, "trials": 0, "peers": [], "space": space, "rounds": rounds}
        run_cells(given | {"out": str(home / name)})
    lines = []
    for target, seconds in (("opencl -device=adreno", 9e-3), ("cuda", 1e-3), ("opencl -device=adreno", 7e-3)):
        task, entity = [target, "dense", [["TENSOR", [1, 8], "float32"]], {}], [["tile_x", "sp", [2, 4]]]
        lines.append(json.dumps({"input": task, "config": {"entity": entity}, "result": [[seconds], 0, 1, 1]}))
    (home / "gpus.log").write_text("\n".join(lines))


INPUTS = {"compiler_passes": small_model, "compare": runs_and_logs}


def quick_run(notebook, home):
    """Returns the run's folder and its results."""
    folder = home / "outputs" / notebook
    with filelock.FileLock(home / f"{notebook}.lock"):
        if not is_complete(folder):
            INPUTS.get(notebook, str)(home)
            arguments = [part for pair in SMALLER[notebook].items() for part in ("-p", *pair)]
            arguments += ["-f", ROOT / "parameters" / notebook / "quick.yaml", "-r", "tag", HOSTILE_TAG]
            done = papermill(notebook, *arguments, "-p", "out", folder, cwd=home)
            assert done.returncode == 0, done.stderr[-3000:]
            printed = done.stderr + done.stdout
            assert not re.search("Scope Saving|KeyboardInterrupt|Warning", printed), printed[-3000:]
    return folder, pd.read_csv(folder / "results.csv")
