import csv
import io
import json

FORMULA = '=HYPERLINK("x"),\n"é"'


def test_history_streams_as_csv_and_json_lines_for_a_reader(kernel, cli, dsn_as):
    cli.env["COORDINATOR_DSN"] = dsn_as("reader")
    assert cli("history", "--csv").stdout.startswith("id,resource,task,")
    for id in kernel.enqueue_copies(70, "default", metadata={"n": [1]}):
        kernel.cancel(id)
    held = kernel.acquire("default", tenant=FORMULA, priority=-5)
    kernel.release(held.id, held.token)

    rows = list(csv.DictReader(io.StringIO(cli("history", "--format", "CSV").stdout)))
    lines = [json.loads(line) for line in cli("history", "--jsonl").stdout.splitlines()]
    assert [int(row["id"]) for row in rows] == [line["id"] for line in lines] == [*range(1, 72)]
    assert (rows[-1]["tenant"], lines[-1]["tenant"]) == ("'" + FORMULA, FORMULA)
    assert (rows[-1]["priority"], rows[-1]["final"], rows[0]["ran"]) == ("-5", "true", "")
    assert json.loads(rows[0]["metadata"]) == {"n": [1]}
    assert float(rows[-1]["ran"]) == lines[-1]["ran"]
    assert len(cli("history", "--csv", "--state", "completed").stdout.split(",default,")) == 2
    assert "choose one" in cli.refuses("history", "--csv", "--json", status=2)
