"""Real models from their `.onnx` files, beside the same models from PyTorch, and ONNX Runtime. It downloads weights."""

import argparse
import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from huggingface_hub import hf_hub_download

import workbench
from benchmarks.common import models, publish
from workbench.common.statistics import time_ratio
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.catalog import named_module
from workbench.frontend.models.files import open_file
from workbench.frontend.models.networks import Built, Options, Tensors
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.peers import peer
from workbench.lab.races.race import exported, race

ROUNDS = 15


def from_hub(name: str, forward: Callable[..., Any], *shape: int, kind: str = "AutoModel") -> Built:
    network = getattr(transformers, kind).from_pretrained(name, use_safetensors=True, dtype=torch.float32)
    return Tensors(network, forward).eval(), [torch.randn(shape)]


def detections(network: Any, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    found = network(image)
    return found.logits, found.pred_boxes


def pretrained(name: str) -> Callable[[], Built]:
    return functools.partial(named_module, name, Options(pretrained=True))


# The field, the module, and whether PyTorch's newer exporter writes the file.
Exported = dict[str, tuple[str, Callable[[], Built], bool]]
EXPORTED: Exported = {
    "resnet18": ("vision", pretrained("resnet18"), False),
    "mobilenetv2": ("vision", lambda: named_module("mobilenetv2"), True),
    "efficientnet_b0": ("vision", lambda: named_module("efficientnet_b0"), False),
    "dinov2-small": ("vision", lambda: from_hub("facebook/dinov2-small", lambda m, x: m(x)[0], 1, 3, 224, 224), True),
    "ssdlite": ("detection", lambda: named_module("mobilenetv3_ssdlite"), False),
    "detr": (
        "detection",
        lambda: from_hub("facebook/detr-resnet-50", detections, 1, 3, 256, 320, kind="AutoModelForObjectDetection"),
        True,
    ),
    "distilbert": ("text", pretrained("distilbert/distilbert-base-uncased"), True),
    "distilgpt2": ("text", pretrained("distilbert/distilgpt2"), False),
    "whisper-tiny": (
        "speech",
        lambda: from_hub("openai/whisper-tiny", lambda m, x: m.encoder(x)[0], 1, 80, 3000),
        True,
    ),
    "wav2vec2": ("speech", lambda: from_hub("facebook/wav2vec2-base-960h", lambda m, x: m(x)[0], 1, 16000), False),
}
TINY: Exported = {"conv": ("vision", lambda: (torch.nn.Conv2d(3, 8, 3).eval(), [torch.randn(1, 3, 8, 8)]), False)}
PUBLIC = {"minilm": ("text", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}


def measure(name: str, scratch: Path, rounds: int) -> dict[str, object]:
    torch.manual_seed(0)
    if name in PUBLIC:
        (field, *spec), module, origin = PUBLIC[name], None, "public"
        path, tokens = Path(hf_hub_download(*spec)), torch.randint(1000, 20000, (1, 128))
        inputs = [tokens, torch.ones_like(tokens), torch.zeros_like(tokens)]
    else:
        field, make, dynamo = (EXPORTED | TINY)[name]
        (module, inputs), path, origin = make(), scratch / "model.onnx", "torch.export" if dynamo else "TorchScript"
        torch.onnx.export(module, tuple(inputs), path, dynamo=dynamo, verbose=False)
    sources = {"file": path} | ({} if module is None else {"module": module})
    programs = {key: workbench.compile(source, inputs, pretuned=False, cache=False) for key, source in sources.items()}
    model, here = open_file(path, inputs=inputs).informative(), DeviceSpec(str(resolve_target()))
    contenders = [exported(key, program.export(scratch / key)) for key, program in programs.items()]
    rows = race([*contenders, peer("onnxruntime", model, here, scratch)], model.inputs, model.expected, here, rounds)
    if failed := [f"{each.variant}: {each.comment}" for each in rows.values() if each.status != "ok"]:
        raise workbench.RunError("; ".join(failed))
    ratio = time_ratio(
        rows["file"].samples_ms, rows["onnxruntime" if module is None else "module"].samples_ms, rows["file"].processes
    )
    times = {f"{key}_ms": np.median(each.samples_ms) for key, each in rows.items()}
    found = {"ratio": ratio.median, "low": ratio.low, "high": ratio.high, "error": rows["file"].error}
    return {
        "model": name,
        "field": field,
        "origin": origin,
        **times,
        **found,
        "fallbacks": len(programs["file"].fallback_layers),
    }


def main(arguments: argparse.Namespace) -> None:
    print("A ratio is the file's time over the module's, or over ONNX Runtime's where there is no module.")
    rows = []
    for name in models(arguments, [*TINY] if arguments.tiny else [*EXPORTED, *PUBLIC]):
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                rows.append(measure(name, Path(scratch), 3 if arguments.tiny else ROUNDS))
            except (RuntimeError, ValueError, OSError) as error:
                if arguments.tiny:
                    raise
                rows.append({"model": name, "failure": str(error)[:400]})
        print(rows[-1], flush=True)
    publish(arguments, "files", pd.DataFrame(rows))
