"""What becomes of each flag of `vllm serve` that Shardmesh does not have under the same name.

The lists follow vLLM 0.36, and keep the older flags that published command lines still have.
In them, `flag=` takes a value, `flag+` takes several, and any other is a switch.
"""

from typing import NamedTuple

SHORT_FLAGS = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-asc": "api-server-count",
    "-n": "nnodes",
    "-r": "node-rank",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dpl": "data-parallel-size-local",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dpb": "data-parallel-backend",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
}

# Implemented under another name. A switch also has the value that it gives that flag.
RENAMED = {
    "kv-cache-memory-bytes=": ("kv-cache-memory", ""),
    "spec-method=": ("speculative-method", ""),
    "spec-model=": ("speculative-model", ""),
    "spec-tokens=": ("num-speculative-tokens", ""),
    "shutdown-timeout=": ("drain-timeout", ""),
    "override-pooler-config=": ("pooler-config", ""),
    "rope-scaling=": ("hf-overrides.rope_scaling", ""),
    "rope-theta=": ("hf-overrides.rope_theta", ""),
    "language-model-only": ("limit-mm-per-prompt.image", "0"),
    "enable-log-requests": ("log-requests", "true"),
    "disable-log-requests": ("log-requests", "false"),
}
# Values that name only a way to get the same result, which `auto` then gets.
LIKE_AUTO = {
    "load-format": "pt mistral hf fastsafetensors runai_streamer instanttensor",
    "kv-cache-dtype": "bfloat16 float16",
    "tool-call-parser": "hf",
    "reasoning-parser": "hf",
}

# Accepted with a notice, by what it adds.
_IGNORED = {
    "": """
        additional-config= all2all-backend= all2all-timeout-seconds= allow-deprecated-quantization
        async-scheduling async-scheduling-depth= attention-backend= attention-config= block-size=
        cache-aware-admission-threshold= cache-aware-admission-window= calculate-kv-scales
        compilation-config= cp-kv-cache-interleave-size= cpu-distributed-timeout-seconds=
        cuda-graph-sizes+ cudagraph-capture-sizes+ data-parallel-backend=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port=
        data-parallel-supervisor-port= dbo-decode-token-threshold= dbo-prefill-token-threshold=
        dbo-schedule= dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate
        decode-context-parallel-size= disable-async-output-proc disable-cascade-attn
        disable-chunked-mm-input disable-custom-all-reduce disable-frontend-multiprocessing
        disable-hybrid-kv-cache-manager disable-mm-preprocessor-cache
        disable-nccl-for-dp-synchronization dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-sync-interval=
        elastic-ep-max-dp-size= enable-batch-sharded-sampling enable-chunked-prefill
        enable-cumem-allocator enable-dbo enable-elastic-ep enable-ep-weight-filter enable-eplb
        enable-extensible-kv-cache enable-flash-late-interaction enable-flashinfer-autotune
        enable-hc-sp enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint
        enable-nccl-comm-suspend enable-prefill-hold enable-shm-tensor-arena encoder-cache-size=
        endpoint-plugin-stop-timeout= engram-config= eplb-config= expert-placement-strategy=
        fail-on-environ-validation fully-sharded-loras gdn-prefill-backend= ignore-patterns+
        interleave-mm-strings ir-op-priority= kda-decode-backend= kda-prefill-backend=
        kernel-config= kv-sharing-fast-prefill linear-backend= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive lora-dtype= lora-split-k-reduction=
        lora-target-modules+ mamba-backend= mamba-block-size= mamba-cache-dtype= mamba-cache-mode=
        mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssm-cache-dtype=
        mamba-ssu-algorithm= master-addr= master-port= max-async-kv-loads-per-step= max-cpu-loras=
        max-cudagraph-capture-size= max-expert-lora-rank= max-long-partial-prefills=
        max-lora-cls-labels= max-lora-rank= max-loras= max-num-active-seqs=
        max-num-inflight-kv-loads= max-num-partial-prefills= max-num-scheduled-tokens=
        max-parallel-loading-workers= max-seq-len-to-capture= media-io-kwargs=
        mm-device-do-normalize mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode=
        mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb=
        mm-tensor-ipc= model-loader-extra-config= moe-backend= monokernel num-scheduler-steps=
        optimization-level= performance-mode= pp-microbatch-min-tokens= preemption-mode=
        prefill-context-parallel-size= prefill-hold-max-wait= prefill-hold-ttft-weight=
        prefill-schedule-interval= prefix-cache-retention-interval= prefix-caching-hash-algo=
        prefix-match-unit= pt-load-map-location= release-weight-page-cache renderer-num-workers=
        replayssm-buffer-len= safetensors-load-strategy= safetensors-prefetch-block-size=
        safetensors-prefetch-num-threads= scheduler-reserve-full-isl shuffle-safetensors-files
        skip-mm-profiling sleep-mode-backend= sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names+ sparse-indexer-topk-backend= specialize-active-lora
        stream-interval= swa-bounded-replay swap-space= ubatch-size= use-fp64-gumbel use-replayssm
        use-tqdm-on-load use-v2-block-manager video-pruning-method= video-pruning-rate= watermark=
        api-server-count= h11-max-header-count= h11-max-incomplete-event-size= ssl-ca-certs=
        cohere-format= cohere-is-reasoning-model anthropic-disabled-thinking-effort=
    """,
    "What it asks for is always on.": """
        enable-auto-tool-choice enable-fault-tolerance enable-offline-docs
        enable-prompt-tokens-details enable-reasoning enable-request-id-headers grpc
        fault-tolerance-config= numa-bind numa-bind-cpus+ numa-bind-nodes+ sse-keep-alive-interval=
        watchdog-config=
    """,
    "Shardmesh has its own logs, metrics and traces.": """
        aggregate-engine-logging collect-detailed-traces+ cudagraph-metrics
        custom-histogram-buckets= disable-access-log-for-endpoints= disable-log-stats
        disable-uvicorn-access-log enable-layerwise-nvtx-tracing enable-log-deltas
        enable-log-outputs enable-logging-iteration-details enable-mfu-metrics
        enable-per-request-metrics enable-server-load-tracking jit-monitor-mode= jit-monitor-verbose
        kv-cache-metrics kv-cache-metrics-sample= log-config-file= log-error-stack log-level=
        logging-config= max-log-len= per-request-spec-decode-metrics= profiler-config=
        ray-workers-use-nsight show-hidden-metrics-for-version= uvicorn-log-level=
    """,
    "A model's own code never runs.": "code-revision= trust-remote-code",
    "The files in transformers' format are used.": """
        chat-template-content-format= config-format= model-impl= tokenizer-mode=
    """,
    "Grammars always use llguidance.": "guided-decoding-backend= structured-outputs-config=",
    "Queues have fixed bounds.": "max-num-queued-reqs= max-num-queued-tokens= max-tokenize-tokens=",
    "The KV cache stays on the device.": "kv-offloading-backend= kv-offloading-size=",
    "--kv-cache-memory sets the cache's size.": "num-gpu-blocks-override=",
    "`shardmesh ray` starts a cell on a Ray cluster.": "distributed-executor-backend=",
}

# Refused, by the reason. Ignoring them would serve something else than was asked for.
_REFUSED = {
    "Adapters change only attention and MLPs. Merge any other into the model.": """
        default-mm-loras= enable-lora-embedding-modules enable-mixed-moe-lora-format
        enable-moe-shared-loras enable-tower-connector-lora
    """,
    "For several hosts, run `shardmesh scheduler` once and `shardmesh worker` on each.": """
        data-parallel-address= data-parallel-external-lb data-parallel-hybrid-lb
        data-parallel-multi-port-external-lb data-parallel-rank= data-parallel-size-local=
        data-parallel-start-rank= headless headless-client-handshake-address= nnodes=1 node-rank=0
    """,
    "Weights are not offloaded. Use more devices, or a quantized checkpoint.": """
        cpu-offload-gb=0 cpu-offload-params+ offload-backend=auto offload-group-size=0
        offload-num-in-group= offload-params+ offload-prefetch-step=
    """,
    "Only text is generated, embedded and scored.": "diffusion-config= mm-encoder-only",
    "It is for the scheduler.": "convert=auto,none runner=auto,generate task=auto,generate",
    "Caches and weights are not passed between servers.": """
        checkpoint-prepare-on-startup ec-events-config= ec-manager-config= ec-transfer-config=
        enable-prompt-token-ids enable-scale-out kv-events-config= kv-transfer-config=
        mm-tensor-refs-config= model-share-config= weight-transfer-config=
    """,
    "Plug-ins are not loaded.": """
        io-processor-plugin= logits-processors+ middleware= model-class-overrides= scheduler-cls=
        tool-server= worker-cls=auto worker-extension-cls=
    """,
    "Parsers are built in. Leave out the parser's name too, and it is detected.": """
        reasoning-config= reasoning-parser-plugin= tool-parser-plugin=
    """,
    "Shardmesh does not have that feature.": """
        aux-output-config= disable-fastapi-docs disable-sliding-window enable-mm-embeds
        enable-prompt-embeds enable-return-routed-experts enable-sleep-mode enable-ssl-refresh
        enable-tokenizer-info-endpoint enable-trace-replay exclude-tools-when-tool-choice-none
        fingerprint-mode=full fingerprint-value= kv-cache-dtype-skip-layers+
        logprobs-mode=raw_logprobs quantization-config= reasoning-effort-map=
        response-role=assistant return-sampling-mask scheduling-policy=fcfs,priority ssl-ciphers=
        trust-request-mm-kwargs watermark-config=
    """,
    "Ask for it in each request: see docs/api.md.": """
        enable-force-include-usage masked-token-ids+ return-tokens-as-token-ids
        tool-strict-level=auto
    """,
    "A router always needs a tokenizer. Name one with --tokenizer.": """
        skip-tokenizer-init tokens-only
    """,
    "Download that version into a folder, and name it with --tokenizer.": "tokenizer-revision=",
    "Use --hf-overrides.": "hf-config-path=",
    "Set HF_TOKEN instead.": "hf-token=",
    "Set OTEL_EXPORTER_OTLP_ENDPOINT instead.": "otlp-traces-endpoint=",
    "Set CUDA_VISIBLE_DEVICES instead.": "device-ids=",
    "Require client certificates with --ssl-client-ca.": "ssl-cert-reqs=0",
    "--allowed-origins allows all methods and headers, and no cookies.": """
        allow-credentials allowed-headers=["*"] allowed-methods=["*"]
    """,
    "Routers read no local files. Send an image as a data URL.": "allowed-local-media-path=",
    "Routers listen on --host and --port.": "uds=",
}


class VllmFlag(NamedTuple):
    arity: str  # "", "=" or "+"
    remark: str = ""
    is_refused: bool = False
    harmless_values: tuple[str, ...] = ()  # of a refused flag
    renamed: tuple[str, str] | None = None


def _entry(word: str, remark: str = "", *, is_refused: bool = False) -> tuple[str, VllmFlag]:
    name, equals, values = word.removesuffix("+").partition("=")
    arity = "+" if word.endswith("+") else equals
    harmless = tuple(values.split(",")) if values else ()
    return name, VllmFlag(arity, remark, is_refused, harmless, RENAMED.get(word))


VLLM_FLAGS = dict(
    [
        *map(_entry, RENAMED),
        *(_entry(word, remark) for remark, words in _IGNORED.items() for word in words.split()),
        *(
            _entry(x, why, is_refused=True)
            for why, words in _REFUSED.items()
            for x in words.split()
        ),
    ]
)
