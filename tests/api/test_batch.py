"""`shardmesh batch`, on files as people save them."""

import json
import signal

import pytest

from shardmesh import SamplingParams
from shardmesh_cli.batch.records import read_records
from shardmesh_cli.batch.rows import Defaults, rows_of
from shardmesh_common.errors import OperatorError
from tests.support.mesh import Mesh
from tests.support.processes import Service, eventually, free_ports, refusal, run

PROMPTS = ["naïve, 日本", 'say "a; b"']
CLEAN = [("a", {"prompt": PROMPTS[0], "temperature": 0.5}), ("b", {"prompt": PROMPTS[1]})]
COMMAS = 'id,prompt,temperature\na,"naïve, 日本",0.5\nb,"say ""a; b""",\n'
JSONL = "".join(json.dumps({"id": id} | body, ensure_ascii=False) + "\n" for id, body in CLEAN)


def rows_in(folder, name, content):
    (file := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with file.open("rb") as raw:
        return list(rows_of(read_records(file, raw), Defaults(False, None, {})))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n\n \n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", JSONL),
        ("in.txt", JSONL.replace('"prompt"', '"Prompt"').replace("}\n", ', "label": 1}\n')),
        ("in.csv", COMMAS),
        ("IN.CSV", 'sep=;\nID;Prompt ;TEMPERATURE;\na;naïve, 日本;0,5;\n;;;\nb;"say ""a; b"""'),
        ("in.csv", 'My prompts\nid, prompt, temperature\na, "naïve, 日本", .5\nb, say "a; b"\n'),
        ("in.tsv", 'Custom ID\tprompt\ttemperature\na\tnaïve, 日本\t0.50\nb\tsay "a; b"\n'),
    ],
    ids=range(6),
)
def test_a_file_as_people_save_it_gives_the_same_requests(tmp_path, name, text, encoding, line_end):
    rows = rows_in(tmp_path, name, text.replace("\n", line_end).encode(encoding))
    assert [(row.custom_id, row.body) for row in rows] == CLEAN


@pytest.mark.parametrize(("name", "head"), [("in.txt", ""), ("in.csv", "prompt\n")])
def test_prompts_alone_are_numbered(tmp_path, name, head):
    rows = rows_in(tmp_path, name, head + "\n\n".join(PROMPTS) + ("" if head else " \t"))
    assert [(row.custom_id, row.body["prompt"]) for row in rows] == [
        *zip("12", PROMPTS, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id,text\n1,a", "column named prompt"),
        ("in.csv", "prompt,Prompt\na,b", "two columns"),
        ("in.json", '[\n{"prompt": "a"}]', "each line"),
        ("in.xlsx", b"PK\3\4rest", "workbook"),
        ("in.txt", "ab".encode("utf-16-le"), "UTF-8"),
        ("in.txt", "\n \n", "empty"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(OperatorError, match=cause):
        rows_in(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("in.csv", b"1,caf\xe9", "UTF-8"),
        ("in.csv", b"1,a,b", "more cells"),
        ("in.csv", b'1,"a"b', "quotes"),
        ("in.jsonl", b"[" * 100_000, "JSON"),
        ("in.jsonl", b'{"text": "a"}', "prompt or messages"),
        ("in.jsonl", b'{"url": "/v1/moderations", "body": {}}', "POST"),
        ("in.jsonl", b'"' + b"a" * 2**24 + b'"', "limit"),
    ],
    ids=range(7),
)
def test_a_bad_row_spoils_no_other(tmp_path, name, bad, cause):
    head, good = (b"id,prompt\n", b"1,a") if name == "in.csv" else (b"\n", b'"a"')
    first, second, third = rows_in(tmp_path, name, head + b"\n".join([good, bad, good]))
    assert (first.body, third.body, second.line) == ({"prompt": "a"}, {"prompt": "a"}, 3)
    assert cause in second.fault


def test_a_count_is_read_unless_it_could_mean_two_things(tmp_path):
    counts = [12, 12.0, " 12", "12.0", "1.000", "1,000"]
    text = "".join(json.dumps({"prompt": "a", "max_tokens": count}) + "\n" for count in counts)
    found = [row.body["max_tokens"] for row in rows_in(tmp_path, "in.jsonl", text)]
    assert (found[:4], [type(one) is int for one in found]) == ([12] * 4, [True] * 4 + [False] * 2)


def test_the_ids_in_stored_results_still_match_their_rows(tmp_path):
    assert [row.id for row in rows_in(tmp_path, "in.csv", COMMAS)] == [
        "batch_req_9ce1dcefb6b99c3709f923ed",
        "batch_req_eab7812c912509bd1accec7b",
    ]
    assert [row.id for row in rows_in(tmp_path, "in.jsonl", JSONL)] == [
        "batch_req_6d747c11a0edf31782f98eff",
        "batch_req_eab7812c912509bd1accec7b",
    ]


def results_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def at(mesh):
    return f"--base-url=http://127.0.0.1:{mesh.http_port}/v1"


def test_openais_format_with_bad_rows_among_good_ones(mesh, tmp_path):
    chat = [{"role": "user", "content": "a"}]
    bodies = [{"messages": chat, "stream": True}, {"prompt": "a", "top_p": 7}, {"prompt": "a"}]
    lines = [
        json.dumps({"custom_id": f"r{n}", "method": "POST", "url": url, "body": body})
        for n, body in enumerate(bodies)
        for url in ["/v1/chat/completions" if "messages" in body else "/v1/completions"]
    ]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, "{broken"]))
    flags = "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--max-tokens=9", "--temperature=0"
    result = run("run-batch", *flags, at(mesh))
    assert (result.returncode, "4 result(s), 2 of them errors" in result.stderr) == (0, True)

    rows, params = results_in(tmp_path / "out"), SamplingParams(max_tokens=9, temperature=0)
    assert [row["custom_id"] for row in rows] == ["r0", "r1", "r2", "4"]
    assert [(row["response"] or {}).get("status_code") for row in rows] == [200, 400, 200, None]
    first, third = (rows[n]["response"]["body"]["choices"][0] for n in (0, 2))
    assert first["message"]["content"] == mesh.client.chat(chat, params).text
    assert third["text"] == mesh.client.generate("a", params).text
    assert [row["error"] and row["error"]["message"][:13] for row in rows] == [
        *(None, "Line 2: top_p", None, "Line 4: It is")
    ]

    before = (tmp_path / "out").read_bytes()
    assert run("batch", *flags, f"--base-url=127.0.0.1:{free_ports(1)[0]}").returncode == 0
    assert "comes from another input or other flags" in refusal("batch", *flags, "--chat", at(mesh))
    assert (tmp_path / "out").read_bytes() == before


def test_a_named_model_is_the_one_that_answers_and_an_older_file_resumes(mesh, tmp_path):
    (source := tmp_path / "in.txt").write_text("a\n")
    command = "batch", source, "-o", tmp_path / "out.csv", at(mesh)
    assert "does not serve other" in refusal(*command, "--model=other")
    assert "ends in .csv, but results are written as JSON lines" in run(*command).stderr
    source.write_text("a\nb\n")
    assert run(*command, "--model=org/tiny").returncode == 0
    assert [row["error"] for row in results_in(tmp_path / "out.csv")] == [None, None]


@pytest.mark.parametrize(
    ("name", "text"),
    [("in.csv", "prompt;The Text\nx;a\ny;\n"), ("in.jsonl", '{"the text": "a"}\n{"prompt": "y"}')],
)
def test_another_column_can_hold_the_prompts(tmp_path, name, text):
    (file := tmp_path / name).write_text(text)
    with file.open("rb") as raw:
        good, bad = rows_of(read_records(file, raw, "the text"), Defaults(False, None, {}))
    assert good.body == {"prompt": "a"} and "--prompt-column" in bad.fault


def test_only_errors_are_tried_again_and_a_stopped_retry_loses_nothing(mesh, tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b", "top_p": 7}, {"prompt": "c"}, {"prompt": "d", "n": 0}]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert run("batch", source, "-o", out, at(mesh)).returncode == 0
    before = out.read_text()
    source.write_text(source.read_text().replace(": 7", ": 1") + '"e"\n')

    command = "batch", source, "-o", out, "--retry-errors"
    assert "No router answers" in refusal(*command, f"--base-url=127.0.0.1:{free_ports(1)[0]}")
    assert out.read_text() == before
    assert "5 result(s), 1 of them errors" in run(*command, at(mesh)).stderr
    assert [bool(row["error"]) for row in results_in(out)] == [False, False, False, True, False]
    assert out.read_text().splitlines()[:3:2] == before.splitlines()[:3:2]
    assert sorted(tmp_path.iterdir()) == [source, out]
    assert run("batch", source, "-o", out, at(mesh)).returncode == 0


def test_kills_lose_and_double_no_row(mesh, tmp_path):
    (source := tmp_path / "in.txt").write_text("".join(f"row {n}\n" for n in range(700)))
    out = tmp_path / "out.jsonl"
    command = "batch", source, "-o", out, "--max-tokens=2", "--concurrency=8", at(mesh)
    for size in (1, 100_000):
        with Service(*command) as batch:
            eventually(lambda: out.exists() and out.stat().st_size > size, "results")  # noqa: B023
            batch.process.send_signal(signal.SIGSTOP)
            assert "Another run" in refusal(*command)
            batch.process.kill()
            assert batch.process.wait(10) == -signal.SIGKILL
        out.write_bytes(out.read_bytes()[:-20])  # as if it had died in the middle of a line
    assert run(*command).returncode == 0
    assert [row["custom_id"] for row in results_in(out)] == [str(n + 1) for n in range(700)]
    assert not any(row["error"] for row in results_in(out))


def test_no_other_file_is_overwritten_and_a_missing_router_is_named(tmp_path):
    (source := tmp_path / "in.txt").write_text("a")
    nowhere = f"--base-url=127.0.0.1:{free_ports(1)[0]}"
    assert "Delete the file" in refusal("batch", source, "-o", source, nowhere)
    assert source.read_text() == "a"
    assert "No router answers" in refusal("batch", source, "-o", tmp_path / "out", nowhere)


def test_a_batch_waits_for_a_mesh_that_loses_its_worker(tied_model, tmp_path):
    (source := tmp_path / "in.txt").write_text("a\n" * 400)
    out = tmp_path / "out.jsonl"
    with Mesh() as mesh:
        mesh.start("scheduler", tied_model)
        mesh.start("router", "--recovery-timeout=0")
        worker = mesh.start("worker")
        mesh.wait_until_ready()
        flags = "--max-tokens=2", "--concurrency=2", at(mesh)
        with Service("batch", source, "-o", out, *flags) as batch:
            eventually(lambda: out.exists() and out.stat().st_size, "a result")
            for process in worker.family():
                process.kill()
            batch.wait_for_log("Waiting up to")
            mesh.start("worker")
            assert batch.process.wait(120) == 0
    assert [row["error"] for row in results_in(out)] == [None] * 400


def test_a_batch_with_a_mesh_of_its_own(mesh, tied_model, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt;system;max_tokens\na;b;7\n")
    flags = f"--model={tied_model}", "-tp", 2, "--temperature=0"
    assert run("batch", source, "-o", tmp_path / "out", *flags).returncode == 0
    chat = [{"role": "system", "content": "b"}, {"role": "user", "content": "a"}]
    (row,) = results_in(tmp_path / "out")
    expected = mesh.client.chat(chat, SamplingParams(max_tokens=7, temperature=0)).text
    assert row["response"]["body"]["choices"][0]["message"]["content"] == expected
