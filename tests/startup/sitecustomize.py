"""Runs first in each Python process under test. `conftest.py` puts this folder on their path.

It saves the process time, and makes it refuse to save a figure in which texts collide.
"""

import gc
import itertools
import sys
from importlib.machinery import PathFinder

gc.set_threshold(50_000)  # each full collection walks all of PyTorch's and TVM's modules
sys.modules["rfc3987_syntax"] = None  # jsonschema spends 1.5 s on this optional grammar, which no notebook needs

# These buy precise times, and no test depends on how precise a time is.
SHORTER = {
    "workbench.lab.timing.clock": {"TURN_SECONDS": 0.002},
    "workbench.lab.races.race": {"MIN_PROCESSES": 1, "OPENING_SECONDS": 0, "ROUND_SECONDS": 0.05},
    "workbench.lab.trials.runner": {"QUICK_SECONDS": 0.003, "CAREFUL_SECONDS": 0.01},
    "workbench.lab.tuning.kernels": {"SELECTION_SECONDS": 0.1},
    "workbench.lab.timing.limits": {"PEAK_SECONDS": 0.1, "STREAM_SECONDS": 0.02, "STREAM_BYTES": 2**25},
    "workbench.lab.profiling.timelines": {"MIN_SECONDS": 0.3},
    "workbench.lab.own_kernels.roofline": {"SECONDS": 0.1},
    # The tests disturb each other's measurements, and their plans must not depend on those.
    "workbench.compiler.targets.balance": {"FEWEST_CYCLES": 0.14, "MOST_CYCLES": 0.14, "PROBE_BYTES": 2**22},
}


def collisions(figure):
    """The texts of a drawn figure that overlap another or leave the figure, and the axes that are crushed."""
    from matplotlib.text import Text

    unseen = set()
    for axis in (each for axes in figure.findobj() if hasattr(axes, "xaxis") for each in (axes.xaxis, axes.yaxis)):
        drawn = axis._update_ticks() if axis.axes.axison and axis.get_visible() else []
        ticks = {*axis.majorTicks, *axis.minorTicks} - set(drawn)
        unseen |= {label for tick in ticks for label in (tick.label1, tick.label2)}
    unseen |= {text for each in figure.findobj() if not each.get_visible() for text in each.findobj(Text)}
    texts = [each for each in figure.findobj(Text) if each.get_text().strip() and each not in unseen]
    boxes = {each: Text.get_window_extent(each).padded(-1) for each in texts}
    found = [
        f"{a.get_text()!r} overlaps {b.get_text()!r}"
        for a, b in itertools.combinations(boxes, 2)
        if boxes[a].overlaps(boxes[b])
    ]
    outside = (each for each, box in boxes.items() if not all(figure.bbox.contains(*at) for at in box.corners()))
    found += [f"{each.get_text()!r} is cut off" for each in outside]
    return found + ["the axes are crushed" for axes in figure.axes if axes.get_position().width < 0.3]


def checking_figures(theme):
    usual = theme.png_of

    def png_of(figure):
        image = usual(figure)
        assert not (found := collisions(figure)), f"{figure.get_suptitle()}: {found}"
        return image

    theme.png_of = png_of


class Patching:
    """Changes those modules when they are imported, which also reaches a notebook's kernel."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in SHORTER and name != "workbench.reports.plots.theme":
            return None
        spec = PathFinder.find_spec(name, path)
        usual = spec.loader.exec_module

        def exec_module(module):
            usual(module)
            if name in SHORTER:
                module.USUAL = {key: getattr(module, key) for key in SHORTER[name]}  # for a test of these very values
                vars(module).update(SHORTER[name])
            else:
                checking_figures(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Patching)
