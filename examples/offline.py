"""Run a model inside a script, with no server to start: python offline.py [MODEL]"""

import sys

from shardmesh import LLM, SamplingParams

llm = LLM(model=sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The tallest mountain is", "To boil an egg,", "A prime number is"]
for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
    print(f"Prompt: {output.prompt!r}, answer: {output.outputs[0].text!r}")
