"""Races decoders, and transformers' own models, on a prompt and on the tokens after it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import transformers

from workbench.common.errors import CheckError, InputError
from workbench.common.precisions import UNRELATED
from workbench.frontend.decoding import causal_model
from workbench.frontend.decoding.decoder import Decoder
from workbench.frontend.decoding.forward_pass import TOLERANCE
from workbench.frontend.models.quantisation_loss import loss
from workbench.lab.races import generating
from workbench.lab.timing.clock import in_turns
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.runtime.targets import describe

TIMED_TOKENS = 32


def race_decoders(variants: Mapping[str, Any], token_ids: Any, rounds: int, tolerance: float | None) -> pd.DataFrame:
    """Return a row for each variant and step. `error` is how far its logits after the prompt are from the first's."""
    if others := [
        name for name, each in variants.items() if not isinstance(each, Decoder | transformers.GenerationMixin)
    ]:
        raise InputError(f"variants: a decoder races other decoders and transformers' causal models, not {others[0]!r}")
    decoders = [each for each in variants.values() if isinstance(each, Decoder)]
    prompt = min(decoders, key=lambda each: each.context).checked(token_ids, more=1).tolist()
    count, errors = min(TIMED_TOKENS, *(each.context - len(prompt) for each in decoders)), _errors(variants, prompt)
    for name, each in variants.items():
        is_exact = all(str(one.dtype).endswith("float32") for one in (each, next(iter(variants.values()))))
        if not errors[name] <= (limit := (TOLERANCE if is_exact else UNRELATED) if tolerance is None else tolerance):
            raise CheckError(
                f"{name}: its logits are {errors[name]:.2g} of their size from the first's; the limit is {limit:g}"
            )
    runs = [
        each.generate if isinstance(each, Decoder) else generating.pytorch_generate(each, decoders[0].threads)
        for each in variants.values()
    ]
    tables = []
    for step, tokens in (("prompt", 0), ("token", count)):
        samples = in_turns([generating.timer_of(each)(prompt, tokens) for each in runs], rounds)
        rows = [
            Measurement(name, samples_ms=each, error=errors[name]) for name, each in zip(variants, samples, strict=True)
        ]
        table = results_table(rows, "", describe(decoders[0].target), "", np.nan).drop(columns=["workload", "dtype"])
        tables.append(table.join(ratios_to(rows[0], rows, 2 * max(len(rows) - 1, 1))).assign(step=step))
    return pd.concat(tables, ignore_index=True)


def _errors(variants: Mapping[str, Any], prompt: list[int]) -> dict[str, float]:
    found = {
        name: each.logits(prompt, reuse=False) if isinstance(each, Decoder) else causal_model.next_logits(each, prompt)
        for name, each in variants.items()
    }
    first = next(iter(found.values()))
    # Adding a number to all logits changes no probability.
    return {
        name: loss([each - each.mean()], [first - first.mean()]) if each.shape == first.shape else np.inf
        for name, each in found.items()
    }
