"""Kernel Tuner's cache files, T4 results and tables of knobs."""

import gzip
import json

import pytest

import workbench

RECORDS = [
    ({"tile": 16, "layout": "rows"}, 1.5),
    ({"tile": 32, "layout": "rows"}, None),
    ({"tile": 1000, "layout": "=a"}, 0.25),
]


def cache():
    header = {
        "device_name": "a GPU",
        "kernel_name": "blur",
        "problem_size": [8, 4],
        "tune_params_keys": ["tile", "layout"],
    }
    lines = [
        f'"{n}": {json.dumps(knobs | {"time": time or "CompilationFailedConfig"})}'
        for n, (knobs, time) in enumerate(RECORDS)
    ]
    return json.dumps(header, indent=0)[:-2] + ',\n"cache": {\n' + ",\n".join(lines) + "}\n}"


def t4(unit="miliseconds", scale=1):
    results = [
        {
            "configuration": knobs,
            "invalidity": "correct" if time else "compile",
            "measurements": [{"name": "time", "value": time * scale if time else "failed", "unit": ""}],
        }
        for knobs, time in RECORDS
    ]
    return json.dumps({"metadata": {"timeunit": unit}, "results": results})


TEXTS = {
    "cache": cache(),
    "cache of a search that is still going": cache()[:-3] + ",",
    "t4": t4(),
    "t4 in seconds": t4("seconds", 1e-3),
    "table": "tile,layout,latency_ms\n16,rows,1.5\n32,rows,\n1000,=a,0.25\n",
    "typed table": "Blur\r\n\r\ntile; layout; Latency (ms)\r\n16;rows;1,5\r\n;;\r\n32;rows;FAILED\r\n1.000;=a;0,25",
    "saved trials": "trial,tile,layout,latency_ms,status\n1,16,rows,1.5,ok\n2,32,rows,,failed\n3,1000.0,=a,0.25,ok",
}


@pytest.mark.parametrize("encode", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))], ids=["plain", "gz"])
@pytest.mark.parametrize("kind", TEXTS)
def test_every_form_gives_the_same_records(kind, encode, tmp_path):
    (path := tmp_path / "log").write_bytes(encode(TEXTS[kind]))
    log = workbench.read_log(path)
    assert list(map(json.loads, log.config)) == log[["tile", "layout"]].to_dict("records") == [k for k, _ in RECORDS]
    assert log.latency_ms.fillna(0).tolist() == pytest.approx([1.5, 0, 0.25])
    assert (log.status.tolist(), set(log.evidence)) == (["ok", "failed", "ok"], {"recorded"})


def test_a_cut_cache_file_keeps_its_whole_records(tmp_path):
    (path := tmp_path / "cache.json").write_text(cache()[:-12])
    with pytest.warns(UserWarning, match="cut short"):
        log = workbench.read_log(path)
    assert (len(log), log.workload[0], log.target[0]) == (2, "blur 8x4", "a GPU")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (t4()[:-30].encode(), "line 1"),
        (t4("fortnights").encode(), "fortnights"),
        (cache().replace('"tile": 32', '"tiles": 32').encode(), "'tile'"),
        (gzip.compress(cache().encode())[:-20], "ended before"),
        (b"tile,latency_ms\n1,-3\n", "line 2: latency_ms must be above 0"),
        (b"task,strategy,repeat,trial,latency_ms\na,random,0,1,2\n", "give the run's folder"),
    ],
)
def test_damage_is_named(content, message, tmp_path):
    (path := tmp_path / "log").write_bytes(content)
    with pytest.raises(workbench.InputError, match=message):
        workbench.read_log(path)
