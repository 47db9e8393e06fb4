"""transformers' `generate`, with all of a workload's clients in one batch."""

import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.workloads import Workload


def transformers_tokens_per_second(
    name: str, workloads: list[Workload], threads: int
) -> dict[str, float]:
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def seconds(prompts: list[list[int]], output: int) -> float:
        ids = torch.tensor(prompts)
        started = time.perf_counter()
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=output,
            max_new_tokens=output,
        )
        return time.perf_counter() - started

    seconds([[1] * 32], 4)  # warm-up
    return {
        one.name: one.counted_tokens
        / seconds(one.fresh_prompts(model.config.vocab_size), one.output)
        for one in workloads
    }
