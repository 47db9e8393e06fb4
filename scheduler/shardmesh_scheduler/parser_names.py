"""The values of --tool-call-parser and --reasoning-parser, which are vLLM's. Routers use them."""

from typing import Literal

# fmt: off
ToolCallParser = Literal[
    "auto", "apertus", "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "deepseek_v4", "deepseek_v41", "functiongemma", "gemma4", "glm45", "glm47",
    "granite", "granite4", "hermes", "hunyuan_a13b", "internlm", "jamba", "kimi_k2", "lfm2",
    "ling3", "llama3_json", "llama4_json", "llama4_pythonic", "minimax", "minimax_m2", "mistral",
    "nemotron_json", "olmo3", "openai", "phi4_mini_json", "poolside_v1", "pythonic", "qwen3_coder",
    "qwen3_json", "qwen3_xml", "seed_oss", "step3p5", "xlam",
]
ReasoningParser = Literal[
    "auto", "none", "cohere_command3", "cohere_command4", "deepseek_r1", "deepseek_v3",
    "deepseek_v4", "deepseek_v41", "gemma4", "glm45", "glm47", "kimi_k2", "ling3", "mimo",
    "minimax_m2", "minimax_m2_append_think", "minimax_m3", "mistral", "nemotron_v3", "olmo3",
    "openai_gptoss", "poolside_v1", "qwen3", "seed_oss", "step3", "step3p5",
]
# fmt: on
