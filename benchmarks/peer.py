"""transformers' `generate`, with all of a workload's clients in one batch."""

import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.workloads import Workload


def transformers_tokens_per_second(
    name: str, workloads: list[Workload], threads: int
) -> dict[str, float]:
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    _seconds(model, [[1] * 32], 4)  # warm-up
    return {one.name: generate_tokens_per_second(model, one) for one in workloads}


def generate_tokens_per_second(model: PreTrainedModel, workload: Workload) -> float:
    prompts = workload.fresh_prompts(model.config.vocab_size)
    return workload.counted_tokens / _seconds(model, prompts, workload.output)


def _seconds(model: PreTrainedModel, prompts: list[list[int]], output: int) -> float:
    ids = torch.tensor(prompts, device=model.device)
    started = time.perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        min_new_tokens=output,
        max_new_tokens=output,
    ).cpu()
    return time.perf_counter() - started
