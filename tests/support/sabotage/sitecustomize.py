"""Python runs this at its start, in the processes that a test gives a Sabotage's variables.

gpus       what NVML reports. Ranks that are given such a GPU compute on the CPU.
nvml_error the code with which NVML refuses to start
cuda_error what torch raises when a rank opens its GPU
kernels    the Triton kernels that are slightly wrong on rank 0, which keeps its real device
deadline   the seconds that a rank may go without progress, once it has imported torch
trial      "stall" or "wrong": what all-reduces do, unless the variable `cure` has been set
capture    "stall" or "crash": what graph capture does, unless it has been given up
load       "slow", "stall", "crash" or "out-of-memory": how rank 1 loads
memory     the bytes that rank 1 finds free once it has loaded
host_memory the bytes that an agent finds free
poison     a token. A rank aborts at a step that admits a prompt which starts with three of it.
slow_steps each step takes twice the `step_deadline`, and advances all the while
delay      each step waits these seconds before it runs, so that endless streams cost little
pace       each step takes these seconds and computes nothing. Its tokens are all 100.
asleep     a token. A rank sleeps at a step that admits a prompt which starts with it.
constants  new values, by module and name, for the scheduler and for agents
"""

import dataclasses
import functools
import importlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def orders():
    return json.loads(Path(os.environ["SABOTAGE"]).read_text())


def stand_still():
    time.sleep(600)


def fake_nvml():
    import pynvml

    from shardmesh_worker.agent import devices

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def start():
        if code := orders().get("nvml_error"):
            raise pynvml.NVMLError(code)

    for name in [name for name in vars(pynvml) if name.startswith(("nvmlDevice", "nvmlSystem"))]:
        setattr(pynvml, name, unsupported)
    pynvml.nvmlInit, pynvml.nvmlShutdown = start, lambda: None
    pynvml.nvmlSystemGetDriverVersion = lambda: "535.183.01"
    pynvml.nvmlDeviceGetCount = lambda: len(orders()["gpus"])
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: orders()["gpus"][index]
    pynvml.nvmlDeviceGetUUID = lambda gpu: gpu["uuid"]
    pynvml.nvmlDeviceGetComputeMode = lambda gpu: 3 * gpu["exclusive"]
    pynvml.nvmlDeviceGetMemoryInfo = lambda gpu, _: SimpleNamespace(
        total=81 * 2**30, reserved=2**30, free=gpu["free"]
    )
    pynvml.nvmlDeviceGetComputeRunningProcesses = lambda gpu: [
        SimpleNamespace(pid=pid, usedGpuMemory=None) for pid in gpu["holders"]
    ]
    if "nvlink" in orders():
        pynvml.nvmlDeviceGetP2PStatus = lambda *_: pynvml.NVML_P2P_STATUS_OK
    real = devices.torch_versions
    devices.torch_versions = lambda: real() | {"cuda": "13.0"}


def change_constants(package):
    import shardmesh_cli  # noqa: F401 (it sets variables for gRPC)

    for name, values in orders().get("constants", {}).items():
        if name.startswith((package, "shardmesh_common")):
            module = importlib.import_module(name)
            assert values.keys() <= vars(module).keys(), name
            vars(module).update(values)


def sabotage_agent():
    change_constants("shardmesh_worker")
    from shardmesh_worker.progress import STALL_SECONDS, STEP_STALL_SECONDS, Activity

    if "gpus" in orders():
        fake_nvml()
    if free := orders().get("host_memory"):
        from shardmesh_worker.agent import facts

        facts.available_memory = lambda: free
    if seconds := orders().get("deadline"):
        STALL_SECONDS.update(dict.fromkeys(STALL_SECONDS.keys() - {Activity.IMPORTING}, seconds))
    if seconds := orders().get("step_deadline"):
        STEP_STALL_SECONDS[Activity.COMPUTING] = seconds


def sabotage_rank():
    import torch

    from shardmesh_protos.v1.membership_pb2 import Phase, StepResult
    from shardmesh_worker.progress import Activity
    from shardmesh_worker.rank import gpu_access, kv_budget, lifecycle
    from shardmesh_worker.rank.preparation import Preparation

    run_rank, connect, prepare = lifecycle.run_rank, lifecycle._connect, Preparation.run

    def one_shot(group, _):
        """For symmetric memory, which CPUs lack."""

        def all_reduce(x):
            if (fault := orders()["nvlink"]) == "stall":
                stand_still()
            x.copy_(group.all_gather(x).sum(0))
            x.view(-1)[-1:].view(torch.uint8)[0] ^= fault == "one bit" and group.rank
            return True

        return all_reduce

    if orders().get("nvlink") not in (None, "missing"):
        from shardmesh_worker.distributed import symmetric_memory

        symmetric_memory.OneShotAllReduce = one_shot

    def refuse_the_gpu(_):
        raise RuntimeError(orders()["cuda_error"])

    def connect_badly(*arguments):
        if "cuda_error" in orders():
            fake_nvml()
            torch.cuda.set_device, torch.version.cuda = refuse_the_gpu, "13.0"
            gpu_access.claim(torch.device("cuda:0"))
        stage = connect(*arguments)
        group = stage.group
        fault, all_reduce = orders().get("trial"), group.all_reduce

        def deliver_badly(x):
            if fault == "stall":
                stand_still()
            all_reduce(x)
            x[0, -1] += group.rank

        if fault and orders().get("cure", "") not in os.environ:
            group.all_reduce = deliver_badly
        return stage

    def load_badly(fault, group, progress):
        if group.rank == 0:
            if fault == "crash":  # it fails too, for having lost its peer
                group.all_gather(torch.zeros(1))
        elif fault == "slow":
            for _ in range(10 * orders()["deadline"]):
                progress.advance(Activity.LOADING)
                time.sleep(0.2)
        elif fault == "stall":
            stand_still()
        elif fault == "crash":
            raise OSError("the disk is on fire")
        else:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def prepare_badly(self, weights):
        place, stage, link, progress = self._place, self._stage, self._link, self._progress
        group, send, capture = stage.group, link.send, orders().get("capture")

        def send_after_capture(**message):
            if "ready" in message and capture and not place.settings.enforce_eager:
                send(phase=Phase(name="capturing"))
                with progress.counting_as(Activity.CAPTURING):
                    stand_still() if capture == "stall" else os.abort()
            send(**message)

        link.send = send_after_capture
        if group.rank == 1 and (free := orders().get("memory")):
            kv_budget.available_memory = lambda: free
        if fault := orders().get("load"):
            load_badly(fault, group, progress)
        for kernel in orders().get("kernels", []) if group.rank == 0 else []:
            from broken_kernels import break_kernel, slightly_wrong

            break_kernel(kernel, slightly_wrong)
        runner = prepare(self, weights)
        if "poison" in orders():
            runner.launch = functools.partial(run_badly, runner.launch, progress)
        if "asleep" in orders():
            runner.launch = functools.partial(fall_asleep, runner.launch)
        if seconds := orders().get("delay"):
            runner.launch = functools.partial(run_late, runner.launch, seconds)
        if seconds := orders().get("pace"):
            runner.launch = functools.partial(only_wait, seconds, {}, stage.samples)
        return runner

    def fall_asleep(run, step):
        if any(one.token_ids[0] == orders()["asleep"] for one in step.admissions):
            stand_still()
        return run(step)

    def run_late(run, seconds, step):
        time.sleep(seconds)
        return run(step)

    def only_wait(seconds, admitted, samples, step):
        due, result = time.monotonic() + seconds, StepResult(epoch=step.epoch, number=step.number)
        for one in step.admissions:
            unread = len(one.token_ids) - one.cached_tokens
            admitted[one.sequence_id] = SimpleNamespace(unread=unread, top=one.sampling.logprobs)
        tops = []
        for id, count in zip(step.chunks.sequence_ids, step.chunks.counts, strict=True):
            admitted[id].unread -= count
            if samples and admitted[id].unread <= 0:
                tops.append(admitted[id].top)
        result.token_ids.extend([100] * len(tops))
        for row, count in enumerate(tops):
            if count:
                result.details[row].token_id = 100
                result.details[row].top_token_ids.extend(range(100, 100 + count))
                result.details[row].top_logprobs.extend([-1.1] * count)
        time.sleep(max(0, due - time.monotonic()))
        return lambda: result

    def run_badly(run, progress, step):
        now = orders() if step.admissions else {}
        if any(one.token_ids[:3] == [now["poison"]] * 3 for one in step.admissions):
            os.abort()
        for _ in range(10 * now["step_deadline"] if now.get("slow_steps") else 0):
            progress.advance(Activity.COMPUTING)
            time.sleep(0.2)
        return run(step)

    if "kernels" not in orders():
        lifecycle.run_rank = lambda spec, *others: run_rank(
            dataclasses.replace(spec, device="cpu"), *others
        )
    lifecycle._connect, Preparation.run = connect_badly, prepare_badly


if "shardmesh_worker.rank" in sys.orig_argv:
    from shardmesh_common.imports import gc_paused

    with gc_paused():  # as the rank would, had it been the first to import torch
        sabotage_rank()
elif {"worker", "doctor", "plan"} & {*sys.orig_argv}:
    sabotage_agent()
elif "scheduler" in sys.orig_argv:
    change_constants("shardmesh_scheduler")
