"""Every notebook's report, as a reader sees it in a browser. Each figure's texts were checked when it was drawn."""

import re
import shlex

import matplotlib.figure
import pandas as pd
import pytest
from helpers import assert_report_holds, chromium, figures_in_no_table
from quick_runs import HOSTILE_TAG

from workbench import cli
from workbench.lab.devices.opencl.drivers import device_facts
from workbench.reports.pages.publishing import publish
from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.plots import theme
from workbench.reports.runs.record import read_record

RIDDLES = r"leaves [\d.]+ of|speed-up of 0|\b0\.\d+ times as (long|fast|slow)|: (faster|slower)\b|`|\bnan\b"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def read(browser, quick):
    """Opens a notebook's report, offline. Returns the page and the run's folder."""
    page, requests = browser.new_context(offline=True, viewport={"width": 1280, "height": 900}).new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_report(notebook):
        folder, _ = quick(notebook)
        page.goto((folder / "report.html").as_uri())
        return page, folder

    yield open_report
    assert all(url.startswith(("file:", "data:")) for url in requests)


def findings_on(page):
    return [page.inner_text(".answer"), *page.locator(".more li").all_inner_texts()]


def rows_of(page, *columns):
    """These columns of the first table that has them all."""
    tables = page.eval_on_selector_all(
        "table", "all => all.map(table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent)))"
    )
    header, *rows = next(table for table in tables if set(columns) <= set(table[0]))
    return pd.DataFrame(rows, columns=header)[list(columns)]


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_a_report_opens_like_an_abstract(notebook, read):
    page, folder = read(notebook)
    assert_report_holds(folder)
    assert page.inner_text("h1 + p").endswith("?") and HOSTILE_TAG in page.inner_text("p.facts")
    assert 1 <= len(re.findall(r"\.(?: |$)", page.inner_text(".answer"))) <= 3
    assert page.inner_text(".findings .facts").startswith("How sure:")
    plot, contents = (page.locator(each).bounding_box() for each in ("#answer img", ".contents"))
    assert plot["y"] + plot["height"] <= min(900, contents["y"])
    assert not re.search(RIDDLES, " ".join(findings_on(page)))
    assert figures_in_no_table(findings_on(page), page.content()) == []
    links = page.eval_on_selector_all(".contents a", "all => all.map(a => [a.hash, a.textContent])")
    assert [page.inner_text(place) for place, _ in links] == [title for _, title in links]
    assert page.locator("script, details.source[open]").count() == 0

    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    assert all(0 < each < 900 for each in page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    main = page.eval_on_selector("#answer img", "image => image.currentSrc")
    page.get_by_role("link", name="All runs").click()
    assert page.locator(f".card:has(a[href='{notebook}/report.html']) img").get_attribute("src") == main
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and HOSTILE_TAG in page.inner_text("table")


def test_the_checks_of_numbers_and_figures_can_fail(quick):
    assert figures_in_no_table(["It takes 987.6 ms."], (quick("tuning")[0] / "report.html").read_text())
    axes = matplotlib.figure.Figure(layout="constrained").subplots()
    for word in ("one", "other"):
        axes.text(0.5, 0.5, word)
    with pytest.raises(AssertionError, match="'one' overlaps 'other'"):
        theme.png_of(axes.figure)


@pytest.mark.parametrize("notebook", ["tuning", "hvx_elementwise", "network_benchmark"])
def test_a_reports_command_gives_the_same_parameters(notebook, read, monkeypatch):
    page, folder = read(notebook)
    given = []
    monkeypatch.setattr(cli.batch, "run_notebook", lambda name, values: given.append(NOTEBOOKS[name](**values)))
    program, *arguments = shlex.split(page.inner_text(".command"))
    assert (program, cli.main(arguments)) == ("workbench", 0)
    assert given[0].model_dump(exclude={"out"}) == read_record(folder).parameters


@pytest.mark.usefixtures("opencl_driver")
def test_the_texture_report_says_who_won_and_what_a_cpu_driver_is_worth(read):
    answer = read("texture_conv2d")[0].inner_text(".answer")
    assert re.search(r"^(Textures (lose|win)|Neither).* reads textures (is|seems) .*as (slow|fast) as the best", answer)
    assert ("says nothing about a phone" in answer) == device_facts("").is_cpu


def test_a_kernel_has_one_speed_in_the_findings_the_table_and_the_plots(read):
    page, folder = read("kernel_lab")
    (said,) = re.findall(r"([\d.]+) GFLOPS", " ".join(findings_on(page)))
    assert said == max(rows_of(page, "gflops", "peak_share").gflops, key=float)
    speeds = (pd.read_csv(folder / f"{name}.csv").gflops.tolist() for name in ("figures/steps", "figures/roofline"))
    assert list(speeds) == [pd.read_csv(folder / "results.csv").gflops.tolist()] * 2


def test_a_profiles_kernels_and_overhead_make_up_the_headline_time(read):
    page, folder = read("vm_profiler")
    books, kernels = rows_of(page, "end_to_end_ms", "kernel_sum_ms").iloc[0], pd.read_csv(folder / "operators.csv")
    assert f"takes {books.end_to_end_ms} ms" in page.inner_text(".answer")
    assert kernels.total_ms.sum() == pytest.approx(float(books.kernel_sum_ms), rel=0.006)
    assert re.search(r"the layer named “\d”", " ".join(findings_on(page)))
    assert all(float(share) <= 100 for share in re.findall(r"([\d.]+)%", " ".join(findings_on(page))))


def test_a_float16_report_says_that_the_peers_ran_in_float32(read):
    assert "ONNX Runtime ran in float32, and the workbench in float16." in read("vm_profiler")[0].inner_text(
        ".findings"
    )


def test_titles_say_what_the_bars_are(read):
    """Six rounds give an interval for a time, but not for several ratios. Five give none."""
    titles = {
        notebook: read(notebook)[0].eval_on_selector_all("img", "all => all.map(each => each.alt)")
        for notebook in ("texture_conv2d", "vm_profiler", "tuning")
    }
    assert "95% intervals" in titles["texture_conv2d"][0]
    assert ["too few rounds" in each for each in titles["vm_profiler"] if each.startswith("Against unbound")] == [True]
    assert "too few rounds" in titles["tuning"][0] and "95%" not in " ".join(titles["tuning"])
    assert "95%" not in read("tuning")[0].inner_text("body")


def test_a_published_page_has_only_what_makes_sense_there(read, quick, tmp_path):
    folders = [quick(notebook)[0] for notebook in NOTEBOOKS]
    page, _ = read("tuning")
    for report in publish(folders, tmp_path / "site").parent.glob("*/report.html"):
        page.goto(report.as_uri())
        assert not re.search(r"(?i)edit th|next cell|cell again|add your own|were given", page.inner_text("body"))
        assert "widgets." not in page.content().replace("import widgets", "")
        shown = "all => all.map(each => each.querySelectorAll(':scope > :not(h2, .source)').length)"
        assert all(page.eval_on_selector_all("body > section", shown))
        page.get_by_role("link", name="All runs").click()
        assert page.locator(".card").count() == len(NOTEBOOKS)


def test_a_change_is_put_down_to_the_parameter_that_can_cause_it(read):
    page, _ = read("compare")
    answer = page.inner_text(".answer")
    assert "“space=stock”" in answer and answer.endswith("The two runs differ in space.") and "rounds" not in answer
    assert "raced now" in set(rows_of(page, "method").method)


def test_a_log_has_a_best_for_each_target_and_a_database_has_operators_and_tiles(read):
    page, _ = read("compare")
    best = rows_of(page, "log", "workload", "target", "best_ms", "schedule")
    gpus, database = (best[best.log == name] for name in ("gpus.log", "tuning"))
    assert gpus[["target", "best_ms"]].values.tolist() == [["opencl -device=adreno", "7"], ["cuda", "1"]]
    assert database.workload.str.fullmatch(r"fused_\w*matmul\w*: [\dx, ]+").any()
    assert database.schedule.str.match(r"tile_1 \d+(x\d+)+, tile_2").any()
