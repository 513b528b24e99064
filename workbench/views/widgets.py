"""Widgets for JupyterLab. Notebooks show a static twin of each, for batch runs and reports."""

from collections.abc import Callable, Mapping, Sequence

import ipywidgets

from workbench.views.pages import code_html


def code_picker(names: Sequence[str], listings: Callable[[str], Mapping[str, str]]) -> ipywidgets.VBox:
    """A menu of kernels, over the code of the one that is picked."""
    menu = ipywidgets.Dropdown(options=list(names), value=None, description="Kernel")
    panel = ipywidgets.HTML()

    def show(change: Mapping[str, str]) -> None:
        panel.value = "".join(code_html(title, code, folded=False) for title, code in listings(change["new"]).items())

    menu.observe(show, names="value")
    return ipywidgets.VBox([menu, panel])
