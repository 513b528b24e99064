"""Parameter declarations, and that notebooks, parameter files and docs agree with them."""

import ast
import json
from pathlib import Path

import nbformat
import numpy as np
import pytest
import yaml
from helpers import ROOT
from papermill.translators import PythonTranslator

import workbench
from workbench.common.validation import validated
from workbench.reports.parameters.declarations import Tuning
from workbench.reports.parameters.notebooks import NOTEBOOKS, parameter_comments
from workbench.reports.parameters.parameter_files import parameters_text, read_parameters


def test_every_notebook_is_declared_and_has_quick_and_full_parameters():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == set(NOTEBOOKS)
    for name in NOTEBOOKS:
        assert {"quick", "full"} <= {path.stem for path in (ROOT / "parameters" / name).iterdir()}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_has_the_declared_parameters_and_no_outputs(name):
    cells = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4).cells
    (source,) = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))
    defaults = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(source).body}
    assert defaults == NOTEBOOKS[name]().model_dump()
    explained = [each for group in parameter_comments(name).values() for each, meaning in group.items() if meaning]
    assert explained == list(defaults)
    assert not any(cell.get("outputs") for cell in cells)


@pytest.mark.parametrize(
    "path",
    [path for name in NOTEBOOKS for path in sorted((ROOT / "parameters" / name).glob("*.yaml"))],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_parameter_files_are_valid(path):
    assert validated(NOTEBOOKS[path.parent.name], read_parameters(path)).model_fields_set


def test_the_manual_lists_the_public_surface():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = [f"`{field}`" for declared in NOTEBOOKS.values() for field in declared.model_fields]
    assert [name for name in [*names, *(f"workbench.{name}" for name in workbench.__all__)] if name not in manual] == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"trails": 5}, "trails: unknown parameter; the nearest is 'trials'"),
        ({"trials": "many"}, "trials: must be a valid integer.*'many'"),
        ({"trials": True}, "trials: must be a number"),
        ({"threads": 0}, "threads: must be greater than or equal to 1, got 0"),
        ({"kappa": "inf"}, "kappa: must be a finite number"),
        ({"strategies": "random,baysian"}, "strategies: .*the nearest is 'bayesian'"),
        ({"strategies": "random,random"}, "strategies: must not name anything twice"),
        ({"tag": 7}, "tag: must be text"),
        ({"input_shapes": "1x3x"}, "input_shapes: must be sizes"),
        ({"space": "stock", "dtype": "float16"}, "dtype: must be float32"),
    ],
)
def test_bad_values_are_named_with_their_rule(values, message):
    with pytest.raises(workbench.InputError, match=message):
        validated(Tuning, values)


TEXT = "# a comment\n\ntag: 007\nxi: 1e-4\nsdr: no\nseed: 010\nthreads: null\nstrategies: random, bayesian\n"


@pytest.mark.parametrize(
    "content", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT.encode("utf-16")]
)
def test_values_in_files_mean_what_was_typed(content, tmp_path):
    (path := tmp_path / "p.yaml").write_bytes(content)
    found = validated(Tuning, read_parameters(path))
    assert (found.tag, found.xi, found.sdr, found.seed, found.threads) == ("007", 1e-4, False, 10, None)
    assert found.strategies == ["random", "bayesian"]


def test_names_and_choices_may_be_in_any_case(tmp_path):
    (path := tmp_path / "p.yaml").write_text("Strategies: [Bayesian]\nSDR: Off\nDTYPE: Float16\nTag: Mine")
    found = validated(Tuning, read_parameters(path))
    assert (found.strategies, found.sdr, found.dtype, found.tag) == (["bayesian"], False, "float16", "Mine")


def test_a_bad_value_names_its_file_and_line(tmp_path):
    (path := tmp_path / "p.yaml").write_text("trials: 5\nkappa: 0,5\n")
    with pytest.raises(workbench.InputError, match=r"p\.yaml, line 2: kappa: must be a valid number"):
        validated(Tuning, read_parameters(path) | {"seed": 1})


def test_saved_parameters_read_back_the_same(tmp_path):
    given = Tuning(tag="007", xi=1e-4, model="no", target={"kind": "llvm", "num-cores": 2}, peers=[])
    (path := tmp_path / "p.yaml").write_text(parameters_text(given.model_dump()))
    assert validated(Tuning, read_parameters(path)) == validated(Tuning, yaml.safe_load(path.read_text())) == given


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(workbench.InputError, match="limit is 10,000"):
        validated(NOTEBOOKS["hvx_elementwise"], {"vectors": list(range(1, 2000))})


def test_json_with_a_target(tmp_path):
    (path := tmp_path / "p.json").write_text('{\n\t"target": {"kind": "llvm", "num-cores": 2}\n}')
    assert validated(Tuning, read_parameters(path)).target == {"kind": "llvm", "num-cores": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: 'a' is given twice"),
        ("- 1", "line 1: expected"),
        ("a: [1\nb: 2", "line 2"),
        ("a: &x [1]\nb: *x", "aliases"),
    ],
)
def test_bad_files_name_the_line(text, message, tmp_path):
    (path := tmp_path / "p.yaml").write_text(text)
    with pytest.raises(workbench.InputError, match=message):
        read_parameters(path)


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("model", ("resnet18", "a, b.onnx"), ["resnet18", "a, b.onnx"]),
        ("model", (Path("a.onnx"),), ["a.onnx"]),
        ("dtype", ("Float32", "int8"), ["float32", "int8"]),
        ("sizes", (1, np.int64(8)), [1, 8]),
        ("sizes", (), []),
        ("target", ("llvm -mattr=+a,+b", {"kind": "llvm"}), ["llvm -mattr=+a,+b", {"kind": "llvm"}]),
        ("target", '{"kind": "llvm", "a": 1}', ['{"kind": "llvm", "a": 1}']),
        ("model", "(old) a.onnx,b (new)", ["(old) a.onnx", "b (new)"]),
    ],
)
def test_a_tuple_survives_papermill(name, given, wanted):
    passed = ast.literal_eval(PythonTranslator.translate(given))
    assert getattr(validated(NOTEBOOKS["network_benchmark"], {name: passed}), name) == wanted


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_is_read_as_json(ensure_ascii, tmp_path):
    values = {"tag": 'fast \N{ROCKET} \x85\x7f "[1]"', "peers": [], "sdr": True, "threads": None, "xi": 1e-07}
    (path := tmp_path / "p.json").write_text(json.dumps(values, ensure_ascii=ensure_ascii, indent="\t"))
    assert validated(Tuning, read_parameters(path)) == Tuning(**values)
    path.write_text('{"peers": ["pytorch"],\n"tag": "\\ud83d"}')
    with pytest.raises(workbench.InputError, match="line 2: tag: must be valid Unicode"):
        validated(Tuning, read_parameters(path))


def test_a_mapping_of_the_users_own_keeps_its_names_and_types(tmp_path):
    options = {"Depth": 2, "rate": -1e-07, "name": "5", "flags": [True, None]}
    (path := tmp_path / "p.json").write_text(json.dumps({"Options": options, "grid": {"Tag": [7]}}))
    assert read_parameters(path) == {"options": options, "grid": {"tag": ["7"]}}
