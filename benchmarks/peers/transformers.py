"""transformers' `generate`. It runs in Shardmesh's environment, which has it and torch already."""

from typing import Any

import torch
import transformers

from benchmarks.peer import greedy_tokens
from benchmarks.peers.protocol import Generation, Job, Settings, Stopwatch, serve


class Transformers:
    def __init__(self, folder: str) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        # In 16 bits, torch would round the activations too.
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        self._held: tuple[object, Any] = None, None  # prompts, and their cache

    def version(self) -> str:
        return f"transformers {transformers.__version__}, torch {torch.__version__}"

    def choices(self, job: Job) -> dict[str, list[Any]]:
        return {}

    @torch.inference_mode()
    def generate(self, job: Job, settings: Settings) -> Generation:
        torch.set_num_threads(settings["threads"])
        model, options = self._model, {}
        known = len(job.prompts[0]) - 1 if job.decode_only else job.shared
        watch = Stopwatch()
        if job.decode_only and self._held[0] == job.prompts:
            options["cache"] = cache = self._held[1]
            cache.crop(known - cache.get_seq_length())
        elif job.decode_only or job.shared:
            prefix = torch.tensor([job.prompts[0][:known]])
            options["cache"] = cache = model(prefix, logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(job.prompts))
            if job.decode_only:
                self._held = job.prompts, cache

        def note(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            watch.saw_tokens()
            return scores

        options["logits_processor"] = transformers.LogitsProcessorList([note])
        return watch.stop(greedy_tokens(model, job.prompts, job.output, **options))


if __name__ == "__main__":
    serve(Transformers)
