"""Six pretrained models, called as their model cards call them: eager, under Inductor, and under our back end.

The photograph is scikit-image's Chelsea the cat, by Stefan van der Walt (CC0). The speech is made by Piper's voice
en_US-ljspeech-medium, which was trained on the public-domain LJ Speech data set.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.signal
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks.common import models, publish
from workbench.common.statistics import time_ratio
from workbench.frontend.models.onnx_runtime import reference_session
from workbench.lab.races.pytorch_peer import set_up_inductor
from workbench.lab.timing.clock import clocked, in_turns, median_ms, wait_until_idle
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import relative_error

Card = tuple[Any, Callable[[Any], list[torch.Tensor]]]  # a model, and the call of it that is timed
SENTENCES = [
    "A compiler turns a network into loops that fit the caches of one processor.",
    "The ferry leaves the harbour at dawn, and reaches the island before the shops have opened.",
]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# The second sentence, in the voice's phonemes.
PHONEMES = "ðə fˈɛɹi lˈiːvz ðə hˈɑːɹbɚ æt dˈɔːn, ænd ɹˈiːtʃᵻz ðɪ ˈaɪlənd bᵻfˈoːɹ ðə ʃˈɑːps hæv ˈoʊpənd."  # noqa: RUF001
ROUNDS, TURN_SECONDS = 15, 0.2


def _encoder(name: str) -> Card:
    encoded = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), lambda model: [model(**encoded)[0]]


def _reranker(name: str) -> Card:
    questions = ["When does the ferry leave?"] * len(SENTENCES)
    encoded = transformers.AutoTokenizer.from_pretrained(name)(questions, SENTENCES, padding=True, return_tensors="pt")
    return transformers.AutoModelForSequenceClassification.from_pretrained(name), lambda model: [
        model(**encoded).logits
    ]


def _photograph(name: str) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(name)(
        Image.fromarray(skimage.data.chelsea()), return_tensors="pt"
    )


def _classifier(name: str) -> Card:
    inputs = _photograph(name)
    return transformers.AutoModelForImageClassification.from_pretrained(name), lambda model: [model(**inputs).logits]


def _detector(name: str) -> Card:
    inputs = _photograph(name)

    def detect(model: Any) -> list[torch.Tensor]:
        found = model(**inputs)
        return [found.logits, found.pred_boxes]

    return transformers.AutoModelForObjectDetection.from_pretrained(name), detect


def _speech(name: str) -> Card:
    voice = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_text())
    ids = np.array([[each for sign in f"^_{'_'.join(PHONEMES)}_$" for each in voice["phoneme_id_map"][sign]]])
    feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], "float32")}  # no noise
    sound = reference_session(hf_hub_download("rhasspy/piper-voices", VOICE)).run(None, feed)[0].ravel()
    sound = scipy.signal.resample_poly(sound, 16000, voice["audio"]["sample_rate"])
    features = transformers.AutoProcessor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model, lambda model: [model.generate(features.input_features)]


def _translator(name: str) -> Card:
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        f"translate English to German: {SENTENCES[1]}", return_tensors="pt"
    )
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    return model, lambda model: [model.generate(ids.input_ids, max_new_tokens=40)]


def _tiny(_name: str) -> Card:
    torch.manual_seed(0)
    x = torch.randn(4, 16)
    return torch.nn.Linear(16, 8), lambda model: [model(x)]


CARDS = {
    "sentence-transformers/all-MiniLM-L6-v2": _encoder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": _reranker,
    "microsoft/resnet-50": _classifier,
    "facebook/detr-resnet-50": _detector,
    "openai/whisper-tiny": _speech,
    "google-t5/t5-small": _translator,
}


def measure(name: str, threads: int, backends: list[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.set_num_threads(threads)
    row: dict[str, Any] = {"model": name, "threads": threads}
    calls, results = {}, {}
    for backend in backends:
        model, call = CARDS.get(name, _tiny)(name)
        started, calls[backend] = time.perf_counter(), functools.partial(call, model.eval())
        if backend != "eager":  # `generate` calls the encoder by itself
            for part in (model, model.get_encoder()) if hasattr(model, "generate") else (model,):
                part.compile(backend=backend)
        results[backend] = [list(map(as_array, calls[backend]())) for _ in range(3)][-1]
        if backend != "eager":
            row[f"{backend}_compile_s"] = time.perf_counter() - started
            row[f"{backend}_error"] = relative_error(results[backend], results["eager"])

    def turn(backend: str) -> float:
        wait_until_idle()
        return median_ms(clocked(calls[backend]), 1, TURN_SECONDS)

    with torch.compiler.set_stance("fail_on_recompile"):
        samples = dict(zip(calls, in_turns([functools.partial(turn, each) for each in calls], rounds), strict=True))
    row |= {f"{backend}_ms": np.median(times) for backend, times in samples.items()}
    for other in backends[:-1]:
        ratio = time_ratio(samples["workbench"], samples[other])
        row |= {f"over_{other}": ratio.median, f"{other}_low": ratio.low, f"{other}_high": ratio.high}
    return row


def main(arguments: argparse.Namespace) -> None:
    backends = ["eager", "workbench"] if arguments.tiny else ["eager", *(arguments.peers or ["inductor"]), "workbench"]
    backends, before, rows = list(dict.fromkeys(backends)), torch.get_num_threads(), []
    if "inductor" in backends:
        set_up_inductor()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The back ends share each function's limit, past which PyTorch would run it eagerly.
    with torch.no_grad(), torch.compiler.config.patch(recompile_limit=32):
        for name in models(arguments, ["linear"] if arguments.tiny else list(CARDS)):
            for threads in [arguments.threads or 1] if arguments.threads or arguments.tiny else (1, 2):
                rows.append(measure(name, threads, backends, 2 if arguments.tiny else ROUNDS))
                publish(arguments, "drop_in", pd.DataFrame(rows))
    torch.set_num_threads(before)
