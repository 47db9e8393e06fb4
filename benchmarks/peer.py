"""transformers' `generate` on any device, with all of a workload's clients in one batch."""

import time

import torch
from transformers import PreTrainedModel

from benchmarks.workloads import Workload


def generate_tokens_per_second(model: PreTrainedModel, workload: Workload) -> float:
    prompts = workload.fresh_prompts(model.config.vocab_size)
    started = time.perf_counter()
    greedy_tokens(model, prompts, workload.output)
    return workload.counted_tokens / (time.perf_counter() - started)


def greedy_tokens(
    model: PreTrainedModel, prompts: list[list[int]], output: int, **options: object
) -> list[list[int]]:
    ids = torch.tensor(prompts, device=model.device)
    whole = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        eos_token_id=None,
        max_new_tokens=output,
        **options,
    )
    return whole[:, ids.shape[1] :].tolist()
