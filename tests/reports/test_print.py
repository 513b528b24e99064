"""Figures and tables for a paper."""

import re

import mistune
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from workbench.reports.pages.tables import table_html, table_latex, table_markdown
from workbench.reports.plots import print as printing
from workbench.reports.plots.charts import grouped_bars
from workbench.reports.plots.theme import new_plot, png_of

TABLE = pd.DataFrame({"layer_name": ["a_b & 50% |x|", "[0] <b>\\"], "ms": [1.23456, None], "empty": None})


@pytest.mark.parametrize("letters", [2, 8, 14, 16, 24])
def test_a_long_title_stays_inside_its_figure(letters):
    title = f"Latency of {'dense:240x320x160x640x80'[:letters]} as the searches go on"
    plot, _ = new_plot(title, TABLE, evidence="lines modelled from its kernels, dots measured")
    assert plot.figure.texts[0].get_window_extent().x1 < plot.figure.bbox.x1


@pytest.mark.parametrize("slowest", [0.111, 0.112])
def test_a_tick_at_the_end_of_an_axis_stays_inside_a_column(slowest):
    names = ["dense:64x64x64, untuned", "dense:64x64x64, tuned"]
    table = pd.DataFrame({"name": names, "by": "a", "ms": [0.008, slowest]})
    figure = printing._in_a_column(grouped_bars("Times", table, "name", "by", "ms", "ms").figure)
    figure.set_dpi(220)
    png_of(figure)
    (last,) = (each for each in figure.axes[0].get_xticklabels() if each.get_text() == "0.14")
    assert last.get_window_extent().x1 <= figure.bbox.x1


def test_tables_keep_text_as_text():
    assert table_latex(TABLE).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"layer\_name & ms \\",
        r"\midrule",
        r"a\_b \& 50\% \textbar{}x\textbar{} & 1.23 \\",
        r"{[}0] \textless{}b\textgreater{}\textbackslash{} &  \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    rendered = BeautifulSoup(mistune.html(table_markdown(TABLE)), "html.parser")
    for page in (rendered, BeautifulSoup(table_html(TABLE), "html.parser")):
        assert [cell.get_text() for cell in page.select("td")] == [TABLE.layer_name[0], "1.23", TABLE.layer_name[1], ""]


def test_a_figure_for_print_is_a_column_of_vectors_whose_bars_and_legend_differ_without_colour():
    plot = grouped_bars("Times", pd.DataFrame({"model": "m", "by": list("abc"), "ms": 1.0}), "model", "by", "ms", "ms")
    before, (pdf, _) = plot.png(), printing.for_print(plot)
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) / 72 == pytest.approx(3.33)
    assert b"/Subtype /Image" not in pdf and b"/Type3" not in pdf
    assert plot.png() == before
    figure = printing._in_a_column(plot.figure)
    for patches in (figure.axes[0].containers[-1], figure.legends[0].legend_handles):
        assert len({each.get_hatch() for each in patches}) == 3
        assert all(each.get_hatchcolor() != each.get_facecolor() for each in patches if each.get_hatch())
