import sys

import pytest

import workbench
from workbench.studies.hvx_elementwise import HvxStudy
from workbench.studies.network_benchmark import NetworkStudy
from workbench.studies.texture_conv2d import TextureStudy
from workbench.studies.tuning import TuningStudy
from workbench.studies.vm_profiler import ProfilerStudy


@pytest.mark.parametrize(
    ("notebook", "study", "arguments"),
    [
        ("tuning", TuningStudy, ()),
        ("vm_profiler", ProfilerStudy, ()),
        ("network_benchmark", NetworkStudy, ()),
        ("texture_conv2d", TextureStudy, (None,)),
        ("hvx_elementwise", HvxStudy, ({}, {})),
    ],
)
def test_a_studys_constructor_does_no_work(notebook, study, arguments, open_run):
    run = open_run(notebook, target="no such target")
    assert study(run, *arguments).run is run
    assert {path.name for path in run.folder.iterdir()} == {"run.json", ".lock", ".workbench-run"}


@pytest.mark.parametrize("bad", [{"target": "no such target"}, {"records": "no such records"}])
@pytest.mark.parametrize(
    ("notebook", "start"),
    [("tuning", lambda run: TuningStudy(run).tune()), ("vm_profiler", lambda run: ProfilerStudy(run).profile)],
)
def test_a_bad_parameter_is_refused_before_the_compiler_is_imported(notebook, start, bad, open_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "workbench.frontend.compiling", None)
    with pytest.raises(workbench.InputError, match=next(iter(bad))):
        start(open_run(notebook, **bad))
