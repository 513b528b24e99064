"""`workbench.decoder`."""

from pathlib import Path

from workbench.common.progress import progress
from workbench.frontend.decoding.decoder import Decoder


def decoder(
    name: str | Path, dtype: str = "float32", threads: int | None = None, *, context: int | None = None
) -> Decoder:
    """Compile a Hugging Face causal language model for this CPU.

    Args:
        name: Its name on the hub, or a folder that `save_pretrained` wrote.
        dtype: "float32" or "bfloat16"; or "int8" or "int4", for weights with a scale for each 32.
        threads: All cores by default.
        context: The longest sequence, in tokens. By default the model's own limit, or 4,096 if that is less.

    Returns:
        A decoder, whose `generate(token_ids, count)` yields tokens, and whose `logits(token_ids)` gives their scores.

    Raises:
        InputError: An argument is bad, or the model cannot be loaded or compiled.
        CheckError: The program's logits differ from the model's.
    """
    with progress("Compiling"):
        return Decoder(name, dtype, threads, context)
