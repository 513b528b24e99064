"""Widgets for JupyterLab. In a batch run they are None, and the notebook shows a static version instead."""

from collections.abc import Callable, Mapping, Sequence

import ipywidgets
import pandas as pd

from workbench.common.progress import is_interactive
from workbench.reports.pages.pages import code_html, image_html
from workbench.reports.pages.tables import table_html
from workbench.reports.plots.theme import Plot

ALL, MAX_ROWS = "(all)", 30


def code_picker(
    names: Sequence[str], listings: Callable[[str], Mapping[str, str]], label: str = "Kernel"
) -> ipywidgets.VBox | None:
    """Return a menu of names, which shows the code of the one that is picked."""
    if not is_interactive():
        return None
    menu = ipywidgets.Dropdown(options=list(names), value=None, description=label, layout={"width": "50em"})
    panel = ipywidgets.HTML()

    def show(change: Mapping[str, str]) -> None:
        panel.value = "".join(code_html(title, code, folded=False) for title, code in listings(change["new"]).items())

    menu.observe(show, names="value")
    return ipywidgets.VBox([menu, panel])


def explorer(
    table: pd.DataFrame, columns: Sequence[str], draw: Callable[[pd.DataFrame], Plot | None]
) -> ipywidgets.VBox | None:
    """Return menus that filter a table by these columns, and show the plot and the rows that remain."""
    if not is_interactive() or table.empty:
        return None
    menus = {
        name: ipywidgets.Dropdown(options=[ALL, *values], description=name, style={"description_width": "initial"})
        for name in columns
        if len(values := table[name].dropna().astype(str).unique()) > 1
    }
    panel = ipywidgets.HTML().add_class("explorer-panel")

    def show(_: object = None) -> None:
        rows = table
        for name, menu in menus.items():
            rows = rows if menu.value == ALL else rows[rows[name].astype(str) == menu.value]
        plot = draw(rows) if len(rows) else None
        panel.value = (image_html(plot.png(), plot.title) if plot else "") + table_html(rows, MAX_ROWS)

    for name, menu in menus.items():
        menu.add_class(f"explorer-{name}").observe(show, names="value")
    show()
    return ipywidgets.VBox([ipywidgets.HBox(list(menus.values()), layout={"flex_flow": "wrap"}), panel])
