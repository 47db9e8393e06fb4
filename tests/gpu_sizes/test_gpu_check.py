"""`gpu-check` itself: its order, its use of time, and what it leaves when it is cut short."""

import json
import os
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest

from benchmarks.gpu.__main__ import PARTS, plan
from benchmarks.gpu.checkout import ROOT, environment
from benchmarks.gpu.checks import CHECKS, CHECKS_ALONE
from benchmarks.gpu.report import Report
from tests.support.processes import PATIENCE, Service, eventually, is_running

# The real command, with stages that are given as source code.
WITH_STAGES = """
import json, sys
from benchmarks.gpu import __main__ as command
phases = json.loads(sys.argv.pop(1))
command._PROBE = ""
command.plan = lambda parts, report, on_gpu: [
    command.Phase({name: ["-c", code, str(report.file)] for name, code in stages.items()}, 2)
    for stages in phases
]
sys.exit(command.main())
"""
PRELUDE = """
import itertools, os, pathlib, signal, subprocess, sys, time
from benchmarks.gpu.report import Report
report = Report(pathlib.Path(sys.argv[1]))
"""
HANG = "time.sleep(300)"


def gpu_check(out, *phases, minutes=10):
    phases = [{name: PRELUDE + code for name, code in stages.items()} for stages in phases]
    command = (sys.executable, "-c", WITH_STAGES)
    flags = f"--out={out}", f"--minutes={minutes}"
    env = {"TMPDIR": str(out)}  # a killed run leaves its scratch folder
    return Service(json.dumps(phases), *flags, command=command, cwd=ROOT, env=env)


def report_in(out):
    return json.loads((out / "report.json").read_text())


def outcomes_in(out):
    stages = report_in(out)["stages"]
    return {name: stage["outcome"] for name, stage in stages.items() if name != "imports"}


def logs_in(out):
    with tarfile.open(out / "logs.tar.gz") as archive:
        return {one.name: archive.extractfile(one).read().decode() for one in archive}


def test_speed_comes_first_and_two_ranks_run_alone(tmp_path):
    phases = plan(PARTS, Report(tmp_path), on_gpu=False)
    assert [list(phase.stages) for phase in phases] == [["speed"], list(CHECKS), list(CHECKS_ALONE)]
    assert ("two ranks" in phases[2].stages, phases[2].at_once) == (True, 1)
    assert [plan([part], Report(tmp_path), on_gpu=False)[0] for part in PARTS] == phases


def test_on_a_gpu_the_processes_of_a_check_share_its_tests(tmp_path):
    env = environment(tmp_path / "wheels")

    def collected(arguments):
        command = [sys.executable, *arguments, "--collect-only", "-qq"]
        lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True, timeout=4 * PATIENCE)
        return [line for line in lines.splitlines() if "::" in line]

    whole, dealt = (
        plan(["checks"], Report(tmp_path), on_gpu=one)[0].stages for one in (False, True)
    )
    first, second = (collected(dealt[f"families {number}"]) for number in (1, 2))
    assert first and second and sorted(first + second) == sorted(collected(whole["families"]))


def test_every_file_of_gpu_tests_is_a_check():
    files = {file.name for file in (ROOT / "tests/gpu").glob("test_*.py")} - {"test_compile.py"}
    selections = (CHECKS | CHECKS_ALONE).values()
    assert files == {one for selection in selections for one in selection if one.endswith(".py")}


def test_a_phase_runs_side_by_side_and_ends_before_the_next_starts(tmp_path):
    def meets(own, other):
        return f"""
report.file.with_name("{own}").touch()
while not report.file.with_name("{other}").exists(): time.sleep(0.01)
"""

    alone = "assert [report.read()['stages'][one]['outcome'] for one in 'ab'] == ['passed'] * 2"
    with gpu_check(tmp_path, {"a": meets("a", "b"), "b": meets("b", "a")}, {"c": alone}) as run:
        assert run.process.wait(PATIENCE) == 0
    assert report_in(tmp_path)["passed"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("sys.exit('a cause')", "a cause\n\nfirst: FAILED"),
        ("report.add_figure('share', 0.5, 0.7)", "share: 0.5 (target 0.7) MISSED"),
    ],
    ids=["failure", "missed target"],
)
def test_a_run_goes_on_after_a_bad_stage_and_fails_at_its_end(tmp_path, code, words):
    with gpu_check(tmp_path, {"first": code}, {"the second": "print('fine')"}) as run:
        assert run.process.wait(PATIENCE) == 1
        assert words in run.log
    assert (outcomes_in(tmp_path)["the second"], report_in(tmp_path)["passed"]) == ("passed", False)
    assert sorted(os.listdir(tmp_path)) == ["logs.tar.gz", "report.json"]
    assert logs_in(tmp_path)["logs/the-second.log"] == "fine\n"


def test_a_stage_that_hangs_is_killed_with_its_services_and_leaves_time_for_the_rest(tmp_path):
    stubborn = f"""
signal.signal(signal.SIGINT, signal.SIG_IGN)
report.add_figure("pid", subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
{HANG}
"""
    with gpu_check(tmp_path, {"speed": stubborn}, {"check": ""}, minutes=0.25) as run:
        assert run.process.wait(PATIENCE) == 1
        assert "--minutes" in run.log
    assert outcomes_in(tmp_path) == {"speed": "OUT OF TIME", "check": "passed"}
    (figure,) = report_in(tmp_path)["figures"]
    assert not psutil.pid_exists(figure["value"]) or not is_running(psutil.Process(figure["value"]))


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGTERM, "INTERRUPTED"), (signal.SIGKILL, "RUNNING")], ids=str
)
def test_a_run_that_is_cut_short_leaves_its_figures_and_logs_and_no_process(
    tmp_path, number, outcome
):
    speed = f"print('so far'); report.add_figure('tokens a second', 150); {HANG}"
    with gpu_check(tmp_path, {"speed": speed}, {"check": ""}) as run:
        run.wait_for_log("tokens a second: 150")
        eventually(lambda: "so far" in logs_in(tmp_path)["logs/speed.log"], "the log to be packed")
        family = run.family()
        run.process.send_signal(number)
        assert run.process.wait(PATIENCE) != 0
        eventually(lambda: not any(map(is_running, family)), "the stage to end")
    report = report_in(tmp_path)
    assert ([one["value"] for one in report["figures"]], report["passed"]) == ([150], False)
    assert outcomes_in(tmp_path) == {"speed": outcome, "check": "NOT RUN"}
    assert "so far" in logs_in(tmp_path)["logs/speed.log"]


def test_the_report_is_whole_at_every_moment(tmp_path):
    speed = "for number in range(300): report.add_figure('figure', number)"
    with gpu_check(tmp_path, {"speed": speed}) as run:
        eventually((tmp_path / "report.json").exists, "the report")

        def has_all_figures():
            values = [[one["value"] for one in report_in(tmp_path)["figures"]] for _ in range(200)]
            assert all(some == list(range(len(some))) for some in values)
            return len(values[-1]) == 300

        eventually(has_all_figures, "all figures")
        assert run.process.wait(PATIENCE) == 0


def test_it_needs_no_program_and_no_package_to_say_what_is_missing(tmp_path):
    result = subprocess.run(
        [sys.executable, "-S", "-m", "benchmarks.gpu", f"--out={tmp_path}"],
        cwd=ROOT,
        env={"PATH": "", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert result.returncode == 1
    assert "python -m benchmarks.gpu.checkout" in result.stderr
    assert "torch finds no GPU" in logs_in(tmp_path)["logs/imports.log"]
    assert set(outcomes_in(tmp_path).values()) == {"NOT RUN"}
