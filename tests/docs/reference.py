"""Makes the SQL reference and the list of views from an installed schema's own comments.

`make reference` writes them, and a test holds them to the schema.
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FUNCTIONS = """
    select proname as name, pg_get_function_arguments(oid) as arguments,
        pg_get_function_result(oid) as result, obj_description(oid, 'pg_proc') as comment,
        array(select level from unnest('{reader,worker,admin}'::text[]) level
            where has_function_privilege('coordinator_' || level, oid, 'execute')) as levels,
        proname = any(coordinator._host_functions()) as for_hosts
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


def _short(types):
    plain = re.sub(r"::[a-z]+( with time zone| precision)?(\[\])?", "", types)
    plain = plain.replace(" DEFAULT NULL", " = null").replace(" DEFAULT ", " = ")
    return plain.replace("timestamp with time zone", "timestamptz").replace("coordinator.", "")


def _function(row):
    arguments = re.split(r", (?=[\w\"]+ [\w\"])", _short(row.arguments)) if row.arguments else []
    given = [each.removeprefix("INOUT ") for each in arguments if not each.startswith("OUT ")]
    results = [each.partition(" ")[2] for each in arguments if each.startswith(("OUT ", "INOUT "))]
    result = ", ".join(each.partition(" = ")[0] for each in results) or _short(row.result or "void")
    least = "host" if row.for_hosts and row.levels == ["admin"] else row.levels[0]
    return f"## {row.name}\n{row.comment} Role: {least}.\n`({', '.join(given)})` → `{result}`\n"


def generated(conn):
    """The text of each generated file, by path."""
    views, lines = {}, ["# SQL views\n", f"{NOTICE} See also the [functions](sql-functions.md)."]
    for row in conn.execute(COLUMNS):
        if row.view not in views:
            lines += [f"\n## {row.view}\n\n{row.view_comment}\n", "| Column | Type | Meaning |"]
            lines.append("|---|---|---|")
        views.setdefault(row.view, {})[row.name] = row.type
        meaning = (row.comment or "").replace("|", "\\|")
        lines.append(f"| `{row.name}` | {_short(row.type)} | {meaning} |")
    functions = [
        (
            f"# SQL functions\n\n{NOTICE} See also the [views](sql-views.md). Each names the least "
            "[role](history.md#roles) that may call it. `admission` has the columns status, id, "
            "position, slot, token, expires_at and details.\n"
        ),
        *map(_function, conn.execute(FUNCTIONS)),
    ]
    rows = ",\n".join(f"{json.dumps(view)}: {json.dumps(each)}" for view, each in views.items())
    return {
        ROOT / "docs/sql-views.md": "\n".join(lines) + "\n",
        ROOT / "docs/sql-functions.md": "\n".join(functions),
        ROOT / "coordinator/db/schema/views.json": "{\n" + rows + "\n}\n",
    }
