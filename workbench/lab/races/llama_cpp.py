"""Runs llama.cpp for comparison with the decoder: converts a model, generates tokens, and calls its benchmark."""

import contextlib
import importlib.util
import json
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import RunError
from workbench.common.host import TOOL_SECONDS, find_tool, run_tool

FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
ARCHITECTURES = ("llama", "gpt2")  # that `write_model` knows
CERTAIN = 1e4  # a bias that outweighs any logit
LOOPBACK, SERVER_LOG = "127.0.0.1", "llama-server.log"
# A GPU build offloads every layer by default. With no layers there, it still sends a prompt's products to any device.
ON_CPU = ("-ngl", "0", "-dev", "none")


def reason_absent(config: Any) -> str | None:
    if not all(find_tool(f"llama-{name}") for name in ("bench", "quantize", "server")):
        return "not installed; conda-forge has llama.cpp"
    if not importlib.util.find_spec("gguf"):
        return "its files are written by gguf; pip install gguf"
    return None if config.model_type in ARCHITECTURES else f"only {' and '.join(ARCHITECTURES)} models are converted"


def write_model(model: Any, dtype: str, folder: Path) -> Path:
    """Write the model as a GGUF file. Its vocabulary is made up, since llama.cpp is only given token ids."""
    import gguf

    config, path = model.config, folder / "F32.gguf"
    if dtype != "float32":
        if not (result := folder / f"{FORMATS[dtype]}.gguf").exists():
            run_tool("llama-quantize", write_model(model, "float32", folder), result, FORMATS[dtype], folder=folder)
        return result
    if path.exists():
        return path
    is_llama, heads = config.model_type == "llama", config.num_attention_heads
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    if is_llama:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its rotation pairs neighbours, and not halves
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        array = array.T if not is_llama and ".c_" in name else array  # GPT-2 stores its dense weights transposed
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def _server(path: Path, context: int, threads: int) -> Iterator[Callable[..., Any]]:
    """Run llama-server, the only one of its programs that takes token ids. Yields a function to complete a prompt."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    command = [str(find_tool("llama-server")), "-m", str(path), "-t", str(threads), "-c", str(context + 8)]
    command += ["--host", LOOPBACK, "--port", str(port), "--verbosity", "4", *ON_CPU]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt: Sequence[int], **settings: Any) -> Any:
        settings |= {"prompt": list(prompt), "temperature": 0, "return_tokens": True}
        request = urllib.request.Request(f"http://{LOOPBACK}:{port}/completion", json.dumps(settings).encode())
        deadline = time.monotonic() + TOOL_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), opener.open(request, timeout=TOOL_SECONDS) as answer:
                return json.load(answer)
            time.sleep(0.2)  # it is still loading
        raise RunError("llama-server gave no tokens")

    with path.with_name(SERVER_LOG).open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            yield complete
        finally:
            server.kill()


def greedy_tokens(path: Path, prompt: Sequence[int], count: int, threads: int) -> list[int]:
    with _server(path, len(prompt) + count, threads) as complete:
        return complete(prompt, n_predict=count, ignore_eos=True)["tokens"]


def perplexity(path: Path, tokens: Sequence[int], threads: int) -> float:
    """A bias makes it pick each token of the text in turn. It reports that token's probability from before the bias."""
    surprises = []
    with _server(path, len(tokens), threads) as complete:
        for position, token in enumerate(tokens[1:], start=1):
            answer = complete(tokens[:position], n_predict=1, n_probs=1, logit_bias=[[token, CERTAIN]])
            picked: Any = next(iter(answer.get("completion_probabilities", ())), {})
            if picked.get("id") != token:
                raise RunError(f"llama-server gave no probability for the token {token}")
            surprises.append(-picked["logprob"])
    return float(np.exp(np.mean(surprises)))


def built_with(folder: Path) -> list[str]:
    """Return the instruction sets and options that llama-server logged in this folder."""
    return re.findall(r"(\w+) = 1 \|", "".join(re.findall(r"CPU : .*", (folder / SERVER_LOG).read_text())))


def milliseconds(path: Path, threads: int, length: int, tokens: int, flash: bool) -> float:
    """Run llama-bench. It times one of `tokens` tokens after a prompt of `length`, or with none, the prompt."""
    prompt, context = (0, length) if tokens else (length, 0)
    sizes = {"-p": prompt, "-n": tokens, "-d": context, "-t": threads, "-r": 1, "-fa": int(flash), "-o": "json"}
    flags = (str(each) for pair in sizes.items() for each in pair)
    (row,) = json.loads(run_tool("llama-bench", "-m", path, *flags, *ON_CPU, folder=path.parent))
    return row["avg_ns"] / 1e6 / (tokens or 1)
