"""The engine flags. The command line takes its names and help from this class."""

import contextlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from shardmesh_common.errors import OperatorError, Problems, require_range
from shardmesh_models.checkpoints.pooling_files import Task
from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import BLOCK_TOKENS, Shard, blocks_for
from shardmesh_models.specs.architecture import Architecture, LoraLimits
from shardmesh_models.stages import stage_layers
from shardmesh_scheduler.adapters.flags import lora_modules
from shardmesh_scheduler.overrides import check_generation_overrides, pooler_overrides
from shardmesh_scheduler.parser_names import ReasoningParser, ToolCallParser

MOST_LOGPROBS = 1024
MOST_LORA_RANK, DEFAULT_LORA_RANK = 512, 16
_ENCODER_STEP_TOKENS = 2048


class Speculation(NamedTuple):
    draft_tokens: int
    model: str | None
    is_mtp: bool


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    tensor_parallel_size: int = 1
    """Ranks that share one copy of the model, up to its number of query heads. Also -tp."""
    pipeline_parallel_size: int = 1
    """Stages that each hold some layers, on tensor-parallel ranks of their own. Also -pp."""
    pipeline_layers: str | None = None
    """Each stage's number of layers, such as 18,12. Default: about equal work."""
    tensor_shares: str | None = None
    """Each rank's share of its stage, such as 2,1. Default: equal, if that fits."""
    data_parallel_size: int = 1
    """Replicas that serve starts, and the fewest that a scheduler expects. Also -dp."""
    layout: Literal["auto"] | None = None
    """auto chooses -tp, -pp, -dp and the shares, from the devices that join."""
    reshard: bool = True
    """Let a group that has lost ranks go on with the rest, until others join."""
    enable_expert_parallel: bool | None = None
    """Give ranks whole experts, not a share of each. Default: where that is the better split."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """The weights' type. auto keeps the checkpoint's. CPUs multiply 16-bit types in int16."""
    quantization: (
        Literal[
            "int8",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "fp8",
            "compressed-tensors",
            "modelopt",
            "mxfp4",
        ]
        | None
    ) = None
    """int8 rounds the weights as they load, on CPU. A quantized checkpoint needs no flag."""
    speculative_method: Literal["ngram", "draft_model", "mtp"] | None = None
    """Draft tokens from the text so far, a --speculative-model, or the model's own MTP head."""
    speculative_model: str | None = None
    """A smaller model with the same tokenizer, as a hub name or a folder."""
    num_speculative_tokens: int | None = None
    """The most draft tokens at a time. Default: 7, or 4 with a model, or 2 with mtp."""
    speculative_config: str | None = None
    """The same as vLLM takes it: JSON with method, model and num_speculative_tokens."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """pooling embeds or scores. auto goes by the config and any sentence-transformers files."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """embed serves any model as an embedder, and classify as a reranker."""
    task: Literal["auto", "generate", "embed", "embedding", "score", "classify"] = "auto"
    """vLLM's older flag for --runner and --convert."""
    pooler_config: str | None = None
    """JSON with pooling_type (CLS, MEAN or LAST) or use_activation, in place of the model's."""
    enable_lora: bool = False
    """Serve LoRA adapters beside the model. --lora-modules and --allowed-lora-sources imply it."""
    lora_modules: str | None = None
    """Adapters to serve from the start, each as NAME=FOLDER or NAME=HUB_NAME."""
    max_loras: int = 8
    """The most adapters in a batch. Requests for further ones wait for their turn."""
    max_lora_rank: int | None = None
    """The largest rank of an adapter. Default: 16, or more if one of --lora-modules has more."""
    lora_experts: bool = False
    """Let adapters change a MoE's routed experts. One of --lora-modules that does implies it."""
    allowed_lora_sources: str | None = None
    """Let clients load adapters from these folders and hub names, such as /adapters,my-org/*."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """dummy serves the model's config with random weights, to measure speed and memory."""
    max_model_len: int | None = None
    """The most tokens of a prompt and its answer, such as 32k. Default (auto): all that fit."""
    max_num_seqs: int = 256
    """The most requests that a group runs at once."""
    max_num_batched_tokens: int | None = None
    """The most tokens in one step. Default: 512 on CPU, 2048 on GPU."""
    kv_cache_memory: str | None = None
    """KV cache per rank, such as 512MiB or 8GB. Default on CPU: up to 4GiB, taken as needed."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """fp8 halves the KV cache's memory, and costs some accuracy. auto has 16 bits."""
    gpu_memory_utilization: float = 0.9
    """The share of a GPU's memory that its rank may take."""
    disable_custom_all_reduce: bool = False
    """Leave small all-reduces over NVLink to NCCL too, instead of symmetric memory."""
    enforce_eager: bool = False
    """Capture no CUDA graphs. Decoding is then slower."""
    distributed_timeout_seconds: int | None = None
    """How long ranks may take to connect to each other. Default: 20 on CPU, 120 on GPU."""
    enable_prefix_caching: bool = True
    """Reuse the KV blocks of prompts that start alike."""
    backend: Literal["auto", "cpu", "cuda", "reference"] = "auto"
    """cpu is compiled kernels, cuda is Triton kernels, reference is plain torch and slow."""
    served_model_name: str | None = None
    """The names that clients use. Replies have the first. Default: MODEL as given."""
    tokenizer: str | None = None
    """A hub name or folder to take the tokenizer from. Default: MODEL."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub."""
    download_dir: str | None = None
    """The folder for downloads, on every host. Default: the Hugging Face cache."""
    hf_overrides: str | None = None
    """JSON with values that replace those of the model's config.json."""
    chat_template: str | None = None
    """A Jinja file that replaces the model's chat template, or the template itself."""
    default_chat_template_kwargs: str | None = None
    """JSON with variables for the chat template, which a request can override."""
    limit_mm_per_prompt: str | None = None
    """JSON with the most images in a request, such as {"image": 4}. 0 turns images off."""
    mm_processor_kwargs: str | None = None
    """JSON with max_pixels or min_pixels, the sizes to which Qwen's models scale an image."""
    tool_call_parser: ToolCallParser = "auto"
    """The format of the model's tool calls. auto takes the one that the template writes."""
    reasoning_parser: ReasoningParser = "auto"
    """How the model delimits reasoning. auto reads it from the template; none leaves it in."""
    generation_config: Literal["auto", "none", "vllm"] = "auto"
    """auto takes sampling defaults from the model's generation_config.json. The others do not."""
    override_generation_config: str | None = None
    """JSON with sampling defaults, such as {"temperature": 0.6}. max_new_tokens caps answers."""
    max_logprobs: int | None = None
    """The most alternatives for a token, up to 1024, which -1 stands for. Default: 20."""
    seed: int | None = None
    """Makes the seeds repeatable that a router picks for requests without one."""
    trace_steps: bool = False
    """Also export a span for each step, linked to the traced requests in it."""

    def check(self) -> None:
        problems, most = Problems(), 2**31 - 1
        ranges = {
            "--tensor-parallel-size": (self.tensor_parallel_size, 1, most),
            "--pipeline-parallel-size": (self.pipeline_parallel_size, 1, 1024),
            "--data-parallel-size": (self.data_parallel_size, 1, 1024),
            "--max-model-len": (self.max_model_len, 2, most),
            "--max-num-seqs": (self.max_num_seqs, 1, most),
            "--max-num-batched-tokens": (self.max_num_batched_tokens, 1, most),
            "--distributed-timeout-seconds": (self.distributed_timeout_seconds, 1, 86_400),
            "--max-logprobs": (self.max_logprobs, -1, MOST_LOGPROBS),
        }
        if self.has_lora:
            ranges["--max-loras"] = self.max_loras, 1, 256
            ranges["--max-lora-rank"] = self.max_lora_rank, 1, MOST_LORA_RANK
        for flag, limits in ranges.items():
            problems.attempt(require_range, flag, *limits)
        if not 0 < self.gpu_memory_utilization <= 1:
            problems.append("--gpu-memory-utilization must be above 0 and at most 1.")
        if self.layout and (self.group_size > 1 or self.pipeline_layers or self.tensor_shares):
            problems.append(
                "--layout auto chooses -tp, -pp, --pipeline-layers and --tensor-shares. "
                "Leave out either it or them."
            )
        if self.seed is not None and not -(2**63) <= self.seed < 2**63:
            problems.append("--seed must fit a signed 64-bit integer.")
        for read in (
            *(self.kv_cache_bytes, self.layer_counts, self.image_pixels, self.image_limit),
            *(self.config_overrides, self.generation_overrides, self.template_variables),
            *(self.speculation, self.rank_shares, self.adapters, self.pooler_overrides),
        ):
            problems.attempt(read)
        problems.raise_all()

    def config_overrides(self) -> dict[str, Any]:
        return _json_object(self.hf_overrides, "--hf-overrides")

    def generation_overrides(self) -> dict[str, Any]:
        given = _json_object(self.override_generation_config, "--override-generation-config")
        check_generation_overrides(given)
        return given

    def template_variables(self) -> dict[str, Any]:
        return _json_object(self.default_chat_template_kwargs, "--default-chat-template-kwargs")

    def asked_task(self) -> Task:
        if self.convert == "embed" or self.task in ("embed", "embedding"):
            return "embed"
        if "classify" in (self.convert, self.task):
            return "score"
        if self.runner != "auto":
            return self.runner
        return "pooling" if self.task == "score" else self.task  # type: ignore[return-value]

    def pooler_overrides(self) -> dict[str, Any]:
        return pooler_overrides(_json_object(self.pooler_config, "--pooler-config"))

    @property
    def has_lora(self) -> bool:
        return bool(self.enable_lora or self.lora_modules or self.allowed_lora_sources)

    def adapters(self) -> dict[str, str]:
        """Their locations by their names."""
        return lora_modules(self.lora_modules)

    def for_model(self, model: Architecture | None) -> Self:
        """With the defaults that differ for a model that embeds or scores."""
        if not model or not model.pooling:
            return self
        if self.speculation():
            raise OperatorError("This model generates nothing. Leave out the speculative flags.")
        if not model.family.is_encoder:
            return self
        length, tokens = self.max_model_len or model.default_length, self.max_num_batched_tokens
        if tokens and tokens < length:
            raise OperatorError(
                f"An encoder takes each input in one step, so --max-num-batched-tokens must be at "
                f"least {length}. Raise it, or lower --max-model-len."
            )
        return replace(
            self,
            max_model_len=length,
            max_num_batched_tokens=tokens or max(length, _ENCODER_STEP_TOKENS),
            enable_prefix_caching=False,  # a token's keys depend on the later tokens too
            dtype="float16" if self.dtype == "auto" else self.dtype,
        )

    def image_limit(self) -> int | None:
        """Other kinds of media are always off, so any limit holds for them."""
        text, flag = self.limit_mm_per_prompt or "{}", "--limit-mm-per-prompt"
        if re.fullmatch(r"(\w+=\d{1,9},?)+", text):  # vLLM's older form
            text = json.dumps({k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", text)})
        given = _json_object(text, flag)
        most = given.get("image")
        most = most.get("count") if isinstance(most, dict) else most
        is_count = most is None or (type(most) is int and most >= 0)
        if not is_count or given.keys() - {"image", "video", "audio"}:
            raise OperatorError(f'{flag} must be like {{"image": 4}}.')
        return most

    def speculation(self) -> Speculation | None:
        given = _json_object(self.speculative_config, "--speculative-config")
        method = self.speculative_method or given.pop("method", None)
        model = self.speculative_model or given.pop("model", None)
        count = given.pop("num_speculative_tokens", self.num_speculative_tokens)
        if unknown := given.keys() - {"method", "model", "prompt_lookup_min", "prompt_lookup_max"}:
            raise OperatorError(f"--speculative-config has {min(unknown)!r}. Leave it out.")
        if (method, model, count) == (None, None, None):
            return None
        is_mtp = str(method).endswith("mtp")  # vLLM also has deepseek_mtp and the like
        needs_model = method in ("draft_model", None)
        is_known = needs_model or is_mtp or method == "ngram"
        if not is_known or not isinstance(model, str if needs_model else type(None)):
            raise OperatorError(
                "Speculative decoding takes --speculative-method ngram or mtp, "
                "or a --speculative-model."
            )
        if count is not None and (type(count) is not int or not 1 <= count <= 11):
            raise OperatorError("--num-speculative-tokens must be from 1 to 11.")
        if self.pipeline_parallel_size > 1:
            raise OperatorError("Speculative decoding cannot go with --pipeline-parallel-size.")
        return Speculation(count or (4 if model else 2 if is_mtp else 7), model, is_mtp)

    def image_pixels(self) -> dict[str, int]:
        given = _json_object(self.mm_processor_kwargs, "--mm-processor-kwargs")
        is_known = given.keys() <= {"min_pixels", "max_pixels"}
        if is_known and all(type(one) is int and one > 0 for one in given.values()):
            return given
        raise OperatorError(
            '--mm-processor-kwargs must be like {"max_pixels": 1048576}, '
            "and may also have min_pixels."
        )

    def lora_limits(self) -> LoraLimits:
        rank = self.max_lora_rank or DEFAULT_LORA_RANK
        return (
            LoraLimits(self.max_loras, rank, self.lora_experts) if self.has_lora else LoraLimits()
        )

    def applied_to(self, model: Architecture, *, is_draft: bool = False) -> Architecture:
        speculation = None if is_draft else self.speculation()
        return model.served_with(
            int8=self.quantization == "int8",
            mtp=bool(speculation and speculation.is_mtp),
            expert_parallel=None if is_draft else self.enable_expert_parallel,
            fp8_cache=self.kv_cache_dtype != "auto",
            lora=LoraLimits() if is_draft else self.lora_limits(),
        )

    @property
    def group_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def laid_out(self, shards: int, stages: int) -> Self:
        """The settings of a group with this layout, in equal shares."""
        sizes: dict[str, Any] = {"tensor_parallel_size": shards, "pipeline_parallel_size": stages}
        return replace(self, **sizes, layout=None, pipeline_layers=None, tensor_shares=None)

    def layout_flags(self) -> str:
        flags = f"-tp {self.tensor_parallel_size} -pp {self.pipeline_parallel_size}"
        lists = {"--pipeline-layers": self.layer_counts(), "--tensor-shares": self.rank_shares()}
        return flags + "".join(f" {k} {','.join(map(str, v))}" for k, v in lists.items() if v)

    def layer_counts(self) -> list[int]:
        stages = self.pipeline_parallel_size
        each = "stage of --pipeline-parallel-size"
        return _numbers(self.pipeline_layers, "--pipeline-layers", [stages], each)

    def rank_shares(self) -> list[int]:
        """One for each rank of a group, unless they are equal. One stage's may stand for all."""
        counts = [self.tensor_parallel_size, self.group_size]
        shares = _numbers(self.tensor_shares, "--tensor-shares", counts, "rank")
        return shares and shares * (self.group_size // len(shares))

    def stages_of(self, model: Architecture) -> list[range]:
        return stage_layers(model, self.pipeline_parallel_size, self.layer_counts())

    def kv_layout(self, model: Architecture) -> KvLayout:
        """A draft model shares the block table and may need every token, so then none is freed."""
        if (speculation := self.speculation()) and speculation.model:
            return KvLayout()
        stages = [Shard(model, 0, 1, layers) for layers in self.stages_of(model)]
        return KvLayout.choose(stages, min(self.max_model_len or model.context_length, 2**32 - 1))

    def kv_cache_bytes(self) -> int | None:
        given = self.kv_cache_memory
        return None if given is None else parse_size(given, "--kv-cache-memory")

    def most_kv_tokens(self, max_length: int, model: Architecture | None) -> int:
        """More than this could never be in use."""
        if model and model.family.is_encoder:  # only the steps in flight hold blocks
            step = self.step_tokens("cpu") + self.max_num_seqs * BLOCK_TOKENS
            return (self.pipeline_parallel_size + 2) * step
        return self.max_num_seqs * (blocks_for(max_length) + 1) * BLOCK_TOKENS

    def step_tokens(self, device_type: str) -> int:
        # Streams pause for a whole step, and a CPU is at full speed well below 512 tokens.
        return self.max_num_batched_tokens or (512 if device_type == "cpu" else 2048)

    def sequences(self, device_type: str) -> int:
        """Each takes a token of every step."""
        return min(self.max_num_seqs, self.step_tokens(device_type))


def model_names(given: str | None) -> list[str]:
    """Several are written as a JSON list."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(names := json.loads(given or "[]"), list):
            return list(dict.fromkeys(map(str, names)))
    return [str(given)]


def first_name(given: str | None, otherwise: str = "") -> str:
    """The one that replies have. A client may share its config file with the scheduler."""
    return next(iter(model_names(given)), otherwise)


def _numbers(text: str | None, flag: str, counts: list[int], each: str) -> list[int]:
    if text is None:
        return []
    words = re.findall(r"[^\s,\[\]]+", text)
    if len(words) not in counts or not all(re.fullmatch(r"[1-9][0-9]{0,5}", one) for one in words):
        raise OperatorError(
            f"{flag} must be {' or '.join(map(str, dict.fromkeys(counts)))} positive number(s) "
            f"with commas between, one for each {each}, not {text!r}."
        )
    return list(map(int, words))


def _json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        found = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise OperatorError(
            f"{flag} is not valid JSON: {error}. Put it in single quotes."
        ) from None
    if not isinstance(found, dict):
        raise OperatorError(f"{flag} must be a JSON object.")
    return found


def parse_size(text: str, flag: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not size:
        raise OperatorError(f"{flag} must be like 512MiB or 8GB, not {text!r}.")
    number, prefix, binary = size.groups()
    unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return min(int(float(number) * unit), 2**63)
