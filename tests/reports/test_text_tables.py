"""Tables of knobs: every row and column is kept, and a failure has no time."""

import csv
import io
import json
import random

import pytest

import workbench


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "times.csv").write_bytes(text.encode(encoding))
        return workbench.read_log(path)

    return read


@pytest.mark.parametrize("seed", range(24))
def test_what_csv_writes_is_read_back(seed, read):
    draw = random.Random(seed)
    values = {
        "tile (x, y)": ["16,10", "16,1", "[8, 8]"],
        "M": [None, 16, 2**60 + 1],
        "m": [True, 1, 0.5],
        'the "name"; größe': ["grüße", "größe", "two\nlines", "a|b"],
        "format": ["1.1", "1.10"],
    }
    names = draw.sample([*values, "latency_ms"], 6)
    configurations = [{name: each[n % len(each)] for name, each in values.items()} for n in range(12)]
    times = [draw.choice([None, 0.25, 1400.5]) for _ in configurations[1:]] + [0.5]
    rows = [
        [(knobs | {"latency_ms": time})[name] for name in names]
        for knobs, time in zip(configurations, times, strict=True)
    ]
    csv.writer(text := io.StringIO(), delimiter=draw.choice(",;\t|")).writerows([names, *rows])
    log = read(text.getvalue(), draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    assert [json.dumps(json.loads(each), sort_keys=True) for each in log.config] == [
        json.dumps(each, sort_keys=True) for each in configurations
    ]
    assert log.latency_ms.fillna(0).tolist() == [each or 0 for each in times]
    assert (log.M.tolist(), log.given_format.tolist()) == (values["M"] * 4, values["format"] * 6)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("Status", "Success", "timed out"), ("state", "COMPLETE", "FAIL"), ("valid", "1", "0"), ("error", "", "segfault")],
)
def test_a_row_that_failed_has_no_time(name, good, bad, read):
    log = read(f"block,{name},latency_ms\n16,{good},2.5\n32,{bad},0.001\n64,{bad},-1\n")
    assert (log.status.tolist(), log.latency_ms.min(), log.config[1]) == (
        ["ok", "failed", "failed"],
        2.5,
        '{"block":32}',
    )
    assert read(f"trials,mean,median,{name}\n8,1,1,{bad}\n").status[0] == "failed"


def test_no_row_or_column_is_lost(read):
    log = read(",块,gflops,latency_ms\n" + "0,#ff,7.5,2 ms\n" * 9000 + "1,é,3,1\n")
    assert (len(log), log["块"][0], log.gflops[0], log.column_1.iloc[-1]) == (9001, "#ff", 7.5, "1")
    assert read("# colour,latency_ms\n#ff,1\n# a note, with a comma\n#aa,2\n").colour.tolist() == ["#ff", "#aa"]
    assert read("a,latency_ms\n" + "rows,1\n" * 10_000 + "größe,1\n", "cp1252").a.iloc[-1] == "größe"
    assert read("block;latency_ms\n512;2,5\n1\u00a0024;1\u00a0400,5\n").block.tolist() == [512, 1024]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2,ok\n2,1,so-so", "line 3: .*write ok, failed or skipped"),
        ("1,2,ok\n2,1", "line 3: 2 cells"),
        ("1,2,ok\n#2,1,ok", "line 3: .*a row or a comment"),
        ('1,2,ok\n"2,1,ok\n3,1,ok', "line 3: .*never closed"),
        ("1,2,ok\nMean,2,", "line 3: .*no trial"),
        ('"8,128",2.5,ok', "a number or a pair"),
    ],
)
def test_what_could_be_misread_is_named(rows, message, read):
    with pytest.raises(workbench.InputError, match=message):
        read(f"block,latency_ms,status\n{rows}\n")
