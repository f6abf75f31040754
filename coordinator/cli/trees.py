"""`coordinator tree` and `releases`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from coordinator import Coordinator, TreeNode
from coordinator.cli import options as o
from coordinator.cli.output import plural, print_json_array, print_rows, print_table, say, shorten
from coordinator.cli.queries import call, read
from coordinator.logs import printable

_SHOWN = 20


def tree(
    id: Annotated[int, typer.Argument(metavar="ID")],
    limit: Annotated[
        int | None,
        o.number_option(help=f"Children to show of each job. Default: {_SHOWN}; with --json, all."),
    ] = None,
    budget: Annotated[
        list[str] | None,
        o.text_option(metavar="KIND=N", help="First change a limit of the root's. Repeatable."),
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="First run again every job that ended unfinished.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Show a job and its descendants, and count them by task and state."""
    with Coordinator() as coordinator:
        if budget:
            coordinator.set_tree_budget(id, o.parse_amounts(budget))
        if retry:
            say(f"queued again: {plural(_retry(coordinator, id), 'job')}")
        if as_json:
            print_json_array(coordinator.tree(id, max_children=limit))
            return
        nodes = coordinator.tree(id, max_children=_SHOWN if limit is None else limit)
        totals = call(coordinator, "tree_totals", id=id)
        outline = call(coordinator, "tree_outline", id=id, max_rows=_SHOWN)
        spent = read(coordinator, "budgets", "kind", root_id=nodes[0].root)
    if (top := nodes[0]).parent is not None:
        print(f"Job {id} is a child of {top.parent}, in the tree of {top.root}.")
    for line in _lines(nodes):
        print(printable(line))
    shown = {node.job for node in nodes}
    failed = [
        {**row, "error": shorten((row["error"] or "").partition("\n")[0], 100)}
        for row in outline
        if row["state"] in ("failed", "interrupted") and row["job"] not in shown
    ]
    print_table(failed, ["job", "parent", "task", "state", "error"], title="Failed, among the rest")
    print_table(totals, ["task", "state", "jobs"], title="Descendants")
    print_table(spent, ["kind", "used", "limit"], title="The tree's budget")


def _retry(coordinator: Coordinator, id: int) -> int:
    """Children before parents, so that a replayed parent waits for them."""
    return sum(
        coordinator.retry(node.job).status == "queued"
        for node in sorted(coordinator.tree(id, max_children=None), key=lambda node: -node.depth)
        if node.state in ("failed", "cancelled", "interrupted")
    )


def _lines(nodes: Sequence[TreeNode]) -> Iterator[str]:
    below: dict[int | None, list[TreeNode]] = {}
    for node in nodes[1:]:
        below.setdefault(node.parent, []).append(node)

    def branch(parent: TreeNode, indent: str) -> Iterator[str]:
        children = below.get(parent.job, [])
        hidden = parent.children - len(children)
        under_key = Counter(child.key for child in children)
        for child in children:
            last = child is children[-1] and not hidden
            key = f"{child.key}[{child.index}]" if under_key[child.key] > 1 else child.key
            yield f"{indent}{'└─' if last else '├─'} {key}: {_describe(child)}"
            yield from branch(child, indent + ("   " if last else "│  "))
        if hidden:
            yield f"{indent}└─ … {hidden:,} more"

    yield _describe(nodes[0]) + (f", release {nodes[0].release}" if nodes[0].release else "")
    yield from branch(nodes[0], "")


def _describe(node: TreeNode) -> str:
    text = f"{node.job} {node.task or 'request'} on {node.resource}, {node.state}"
    if node.state == "blocked":
        text += f" (depends on {shorten(', '.join(map(str, node.depends_on or ())), 40)})"
    if node.error:
        text += f": {shorten(node.error.splitlines()[0], 100)}"
    return text


def releases(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    drain: Annotated[
        bool | None,
        typer.Option(
            "--drain/--resume",
            help="Have NAME's workers take only the jobs pinned to it; or new work again.",
            show_default=False,
        ),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show each release's workers and unfinished jobs.

    Given a NAME, the status is 0 if that release may be retired, and 1 while it has jobs.
    """
    if drain is not None and name is None:
        raise typer.BadParameter("--drain and --resume need a release's NAME")
    with Coordinator() as coordinator:
        if name is not None and drain is not None:
            coordinator.drain_release(name, draining=drain)
        rows = [
            row for row in coordinator.releases() if name is None or row.release == name.strip()
        ]
    columns = "release draining workers running queued parked oldest_enqueued_at:oldest retirable"
    which = "No release has" if name is None else f"Release {name} has no"
    print_rows(rows, columns.split(), as_json, empty=f"{which} workers or unfinished jobs.")
    raise typer.Exit(0 if name is None or all(row.retirable for row in rows) else 1)
