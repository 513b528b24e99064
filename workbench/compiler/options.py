"""What a pass or a back end is told about the compilation, and the dump that its result is written to."""

from dataclasses import dataclass
from pathlib import Path

import tvm

from workbench.common.errors import InputError
from workbench.common.files import slug
from workbench.common.folders import Folder
from workbench.common.precisions import PRECISIONS, Precision
from workbench.compiler.choices import Choices
from workbench.compiler.graph.nodes import Node
from workbench.compiler.network import Network

RELAX, GRAPH, CALLS, TENSOR_IR, CODE = ".relax.py", ".graph.txt", ".calls.txt", ".tir.py", ".code.txt"


class Dump:
    """Writes the program to a numbered file as each step ends, so that a compile that fails shows how far it came.

    An earlier dump's files go, and any others stay.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._texts = Folder(folder, "dump"), dict[str, str]()

    def write(self, step: str, suffix: str, text: str) -> None:
        """Writes a step's file. A step that runs again, as a graph pass does between branches, appends to it."""
        is_first, name = not self._texts, slug(step) + suffix
        self._texts[name] = self._texts.get(name, "") + text
        file = f"{list(self._texts).index(name):02}_{name}"
        try:
            if is_first:
                self._folder.require_free(self._folder.listed)  # before the earlier dump goes
                with self._folder.replacing() as draft:
                    (draft / file).write_text(text, "utf-8")
            else:
                self._folder.write({file: self._texts[name]})
        except OSError as error:
            raise InputError(f"dump: cannot write to {self._folder.path}: {error.strerror}") from error


@dataclass(frozen=True)
class Options:
    network: Network
    target: tvm.target.Target
    precision: Precision
    disabled: tuple[str, ...]  # the names of optional passes
    dump: Dump | None
    choices: Choices

    def precision_of(self, node: Node) -> Precision:
        own = self.network.dtypes.get(node.layers[0]) if node.layers else None
        return PRECISIONS[own] if own else self.precision
