"""Batch inference under Ray Data, with the model split over two ranks.

It needs the ray extra and a cluster with three CPUs, such as `ray start --head --num-cpus 3`.
"""

import sys

import ray

from shardmesh import RayPredictor, SamplingParams

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
ray.init("auto")

prompts = ["The sea is", "A fox", "The capital of France is", "Once upon a time"]
answers = ray.data.from_items([{"prompt": prompt} for prompt in prompts]).map_batches(
    RayPredictor,
    fn_constructor_kwargs={
        "model": model,
        "tensor_parallel_size": 2,
        "sampling_params": SamplingParams(temperature=0, max_tokens=16),
    },
    compute=ray.data.ActorPoolStrategy(size=1),  # copies of the model
    batch_size=256,
    num_cpus=0,  # the predictor reserves what its ranks need
)
for row in answers.take_all():
    print(f"{row['prompt']!r} -> {row['generated_text']!r}")
