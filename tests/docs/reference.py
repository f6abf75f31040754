"""Makes the SQL reference and the list of views from an installed schema's own comments.

`make reference` writes them, and a test holds them to the schema.
"""

import itertools
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FUNCTIONS = """
    select proname as name, pg_get_function_arguments(oid) as arguments,
        pg_get_function_result(oid) as result, obj_description(oid, 'pg_proc') as comment,
        array(select level from unnest('{reader,worker,admin}'::text[]) level
            where has_function_privilege('coordinator_' || level, oid, 'execute')) as levels
    from pg_proc where pronamespace = 'coordinator'::regnamespace and proname !~ '^_'
    order by proname collate "C"
"""
COLUMNS = """
    select relname as view, obj_description(c.oid, 'pg_class') as view_comment, attname as name,
        format_type(atttypid, null) as type, col_description(c.oid, attnum) as comment
    from pg_class c join pg_attribute on attrelid = c.oid and attnum > 0
    where relnamespace = 'coordinator'::regnamespace and relkind in ('v', 'r', 'p')
        and relname !~ '^_'
    order by relname collate "C", attnum
"""
NOTICE = "Made from the schema's comments by `make reference`. [SQL](sql.md) explains their use."
# What only our own commands, service and agents call: whole files of sql/, and single functions.
PLUMBING_FILES = """
    features/fleet/*.sql features/commands/batches.sql features/service/reach.sql
    features/shared_calls.sql features/verdicts.sql gates/residency/agents.sql
    gates/residency/inference.sql gates/residency/pacing.sql admin/roles.sql reports/replays.sql
    reports/outline.sql reports/model_settings.sql
"""
PLUMBING = """
    attempt_authority attempt_times authenticate check_charged check_lease_ttl describe_model
    plan_model record_load report_runtime_failure rotate_fleet_token slots_on_host
"""
# Other views refer to these for the columns that they share.
FIRST_VIEWS = ("history", "hourly_use", "queue")


def _plumbing():
    files = [file for pattern in PLUMBING_FILES.split() for file in ROOT.glob(f"sql/{pattern}")]
    names = re.findall(r"function (\w+)\(", "".join(file.read_text() for file in files))
    return {*names, *PLUMBING.split()} - {"configure_runners"}


def _short(types):
    plain = re.sub(r"::[a-z]+( with time zone| precision)?(\[\])?", "", types)
    plain = plain.replace(" DEFAULT NULL", " = null").replace(" DEFAULT ", " = ")
    return plain.replace("timestamp with time zone", "timestamptz").replace("coordinator.", "")


def _function(row):
    arguments = re.split(r", (?=[\w\"]+ [\w\"])", _short(row.arguments)) if row.arguments else []
    given = [each.removeprefix("INOUT ") for each in arguments if not each.startswith("OUT ")]
    results = [each.partition(" ")[2] for each in arguments if each.startswith(("OUT ", "INOUT "))]
    result = ", ".join(each.partition(" = ")[0] for each in results) or _short(row.result or "void")
    least = row.levels[0]
    return f"## {row.name}\n{row.comment} Role: {least}.\n`({', '.join(given)})` → `{result}`\n"


def _view(name, views):
    own, text = list(views[name]), ""
    for other in itertools.takewhile(lambda first: first != name, FIRST_VIEWS):
        theirs = {(row.name, row.type, row.comment) for row in views[other]}
        if len(shared := [r for r in own if (r.name, r.type, r.comment) in theirs]) > 3:
            own = [row for row in own if row not in shared]
            text += f"\nAs in [{other}](#{other}): {', '.join(f'`{r.name}`' for r in shared)}.\n"
    rows = [(row.name, _short(row.type), row.comment.replace("|", "\\|")) for row in own]
    table = "".join("| `{}` | {} | {} |\n".format(*row) for row in rows)
    heading = f"## {name}\n\n{views[name][0].view_comment}\n"
    return f"{heading}\n| Column | Type | Meaning |\n|---|---|---|\n{table}{text}"


def generated(conn):
    """The text of each generated file, by path."""
    columns = {
        view: list(rows)
        for view, rows in itertools.groupby(conn.execute(COLUMNS), lambda r: r.view)
    }
    views = {view: {row.name: row.type for row in rows} for view, rows in columns.items()}
    parts = [f"# SQL views\n\n{NOTICE} See also the [functions](sql-functions.md).\n"]
    parts += [_view(name, columns) for name in columns]
    plumbing = _plumbing()
    functions = [
        (
            f"# SQL functions\n\n{NOTICE} See also the [views](sql-views.md). Each names the least "
            "[role](history.md#roles) that may call it. `admission` has the columns status, id, "
            "position, slot, token, expires_at and details. Any other function of the schema is "
            "for coordinator's own programs.\n"
        ),
        *(_function(row) for row in conn.execute(FUNCTIONS) if row.name not in plumbing),
    ]
    rows = ",\n".join(f"{json.dumps(view)}: {json.dumps(each)}" for view, each in views.items())
    return {
        ROOT / "docs/sql-views.md": "\n".join(parts),
        ROOT / "docs/sql-functions.md": "\n".join(functions),
        ROOT / "coordinator/db/schema/views.json": "{\n" + rows + "\n}\n",
    }
