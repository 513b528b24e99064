import numpy as np
import torch

from workbench.studies.vm_profiler import ProfilerStudy


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(16, 16, 1), torch.nn.Conv2d(16, 16, 1)
        self.norm = torch.nn.BatchNorm2d(16)

    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        return (self.second(y) + y).relu()


def test_an_int8_model_is_compared_with_onnx_runtime_layer_by_layer(tmp_path, open_run):
    torch.manual_seed(0)
    module = torch.nn.Sequential(Block(), Block()).eval()
    torch.export.save(torch.export.export(module, (torch.randn(1, 16, 24, 24),)), tmp_path / "m.pt2")
    np.save(tmp_path / "inputs.npy", torch.randn(3, 16, 24, 24).numpy())
    given = {"model": str(tmp_path / "m.pt2"), "dtype": "int8", "against": "onnxruntime", "threads": 1}
    study = ProfilerStudy(open_run("vm_profiler", **given, calibration=str(tmp_path / "inputs.npy")))
    table = study.differences["onnxruntime"].set_index("layer")
    # Without VNNI, its usual products saturate on this model.
    was_exact = "exact" in study.results().set_index("variant").comment["onnxruntime"]
    assert any("exact 8-bit products" in line for line in study.findings()) == was_exact
    assert table.other_ms[["0.first", "0.second", "1.first", "1.second"]].notna().all()
    # The residual sums count with the convolutions that they are fused into.
    assert set(table.index[table.ours_ms.isna()]) <= {"(unmatched)"}


def test_the_unbound_variant_is_timed_with_its_weights_as_inputs(open_run):
    study = ProfilerStudy(open_run("vm_profiler", model="dense:8x8x8", against="unbound,untuned", threads=1))
    assert study.results().status.tolist() == ["ok", "ok", "skipped"]
    assert study.totals().set_index("variant").packed_weights_mb.astype(bool).to_dict() == {
        "end_to_end": True,
        "unbound": False,
    }
