import json
import sys

from tests.support.hosts import two_hosts
from tests.support.mesh import WITH_TOKEN, greedy
from tests.support.processes import SHARDMESH, Service, run

ASK = """
import json, sys
from shardmesh import Client, SamplingParams
with Client(sys.argv[1]) as client:
    client.wait_until_ready(timeout=100)
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=0)
    print(json.dumps([entry.logprob for entry in client.generate("the fox", params).logprobs]))
"""


def test_a_group_across_hosts_gives_the_same_bits_as_one_on_a_host(mesh, tied_model):
    with two_hosts() as (first, second):
        scheduler, router = f"--scheduler={first.ip}:50052", f"{second.ip}:50051"

        def on(host, *arguments):
            return Service(*arguments, env=WITH_TOKEN, command=host.command(SHARDMESH))

        with (
            on(second, "router", scheduler, f"--host={second.ip}"),
            on(second, "worker", scheduler),
            on(first, "worker", scheduler),
            on(first, "scheduler", tied_model, "-tp", 2, "--listen=0.0.0.0:50052"),
        ):
            answer = run(router, command=first.command(sys.executable, "-c", ASK))
            status = run(
                "status", "--json", scheduler, env=WITH_TOKEN, command=second.command(SHARDMESH)
            )

    assert answer.returncode == 0, answer.stderr
    ranks = json.loads(status.stdout)["groups"][0]["ranks"]
    assert [rank["host"] for rank in ranks] == [first.name, second.name]
    assert {rank["transport"] for rank in ranks} == {"gloo"}
    expected = mesh.client.generate("the fox", greedy(20, logprobs=0)).logprobs
    assert json.loads(answer.stdout) == [entry.logprob for entry in expected]
