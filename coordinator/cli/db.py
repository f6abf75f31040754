"""`coordinator db`: locate, install, upgrade, stop and remove the database.

`dispatch` gives each command --dsn and --schema, which arrive through the environment.
"""

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated

import typer
from psycopg.conninfo import conninfo_to_dict

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import Row, plural, print_json, print_record
from coordinator.cli.queries import call, read
from coordinator.db.embedded import Cluster
from coordinator.db.schema.sources import BUNDLED
from coordinator.db.target import configured_dsn, resolve_dsn, resolve_schema, start_embedded
from coordinator.errors import ConfigurationError

app = typer.Typer(no_args_is_help=True, help="Install, upgrade and locate the database.")


@app.command()
def url() -> None:
    """Print the DSN, starting the embedded server if need be."""
    print(resolve_dsn(None, resolve_schema(None)))


@app.command()
def upgrade() -> None:
    """Install the schema, or bring it up to date."""
    from coordinator.db.schema import migration

    schema = resolve_schema(None)
    dsn = _unmigrated_dsn()
    before, after, changed = migration.upgrade(dsn, schema)
    if before == 0:
        print(f"Installed version {after} in schema {schema!r}.")
        names, statements = _roles(dsn)
        if not all(each["usual"] for each in names):
            print(f"Another installation has the usual roles. This one's are {_listed(names)}.")
        if statements:
            print("This role may not create roles. To have the standard ones, ask a DBA to run:")
            print(*statements, sep="\n")
    elif before < after:
        print(f"Upgraded schema {schema!r} from version {before} to {after}.")
    elif changed:
        print(f"Reinstalled the functions and views of schema {schema!r}, version {after}.")
    elif after > BUNDLED.version:
        print(f"Schema {schema!r} is at version {after}, newer than this client's: left as it is.")
    else:
        print(f"Schema {schema!r} is up to date, at version {after}.")


@app.command()
def sql(
    context: typer.Context,
    from_version: Annotated[
        int,
        typer.Option(
            "--from",
            metavar="VERSION",
            show_default=False,
            help="Upgrade from this version, as `select coordinator.schema_version()` gives it.",
        ),
    ] = 0,
) -> None:
    """Print the install or upgrade script, without connecting."""
    from coordinator.db.schema import migration

    o.refuse_flags(context, ["dsn"], "here: the script is printed without connecting")
    text = migration.script(resolve_schema(None), from_version=from_version)
    sys.stdout.buffer.write(text.encode())  # the script declares UTF-8, whatever the locale


@app.command()
def roles() -> None:
    """Name the standard roles, or print the SQL that sets up those that are missing or shared."""
    names, statements = _roles(None)
    print(*statements or [f"-- The standard roles are set up: {_listed(names)}."], sep="\n")


@app.command()
def retention(
    history: Annotated[float | None, o.duration_option(help="Default: 30d.")] = None,
    totals: Annotated[float | None, o.duration_option(help="Default: 5 years.")] = None,
    payloads: Annotated[
        float | None, o.duration_option(help="Arguments, results and output. Default: as history.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show or set how long history is kept, how long totals and changes are, and payloads."""
    given = {"history": history, "totals": totals, "payloads": payloads}
    spans = {name: timedelta(seconds=value) for name, value in given.items() if value is not None}
    with Coordinator() as coordinator:
        if spans:
            call(coordinator, "set_retention", **spans)
        [row] = read(coordinator, "retention")
    (print_json if as_json else print_record)(row)


@app.command()
def maintain() -> None:
    """Do the housekeeping that is due. Live clients do it by themselves."""
    with Coordinator() as coordinator:
        dropped: list[int] = []
        while True:
            [due] = call(coordinator, "maintain")
            if due["wake_in"] < 1:
                continue
            if dropped and not due["details"].get("prune_history"):
                break
            dropped.append(call(coordinator, "prune_history")[0]["prune_history"])
    print(f"Dropped {plural(sum(dropped), 'day')} of history.")


@app.command()
def stop(context: typer.Context) -> None:
    """Stop the embedded server. Its data stays."""
    o.refuse_flags(context, ["dsn", "schema"], "here: only the embedded server is stopped, whole")
    cluster = Cluster()
    if cluster.stop():
        print(f"Stopped the embedded server in {cluster.base}.")
    else:
        print(f"No embedded server is running in {cluster.home}.")


@app.command()
def uninstall(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Drop the schema, with every job and all history."""
    from coordinator.db.schema import migration

    schema = resolve_schema(None)
    if not yes:
        loss = f"drops schema {schema!r} of {_database_name()}, with every job and all history"
        if not sys.stdin.isatty():
            raise ConfigurationError(f"this {loss}: add --yes to confirm")
        typer.confirm(f"This {loss}. Go on?", abort=True, err=True)
    if migration.uninstall(_unmigrated_dsn(), schema):
        print(f"Dropped schema {schema!r}.")
    else:
        print(f"coordinator is not installed in schema {schema!r}: nothing was dropped.")


def _roles(dsn: str | None) -> tuple[Sequence[Row], list[str]]:
    """The standard roles that there are, and the statements that would make the others."""
    with Coordinator(dsn) as coordinator:
        statements = [row["missing_roles"] for row in call(coordinator, "missing_roles")]
        return call(coordinator, "standard_roles"), statements


def _listed(roles: Sequence[Row]) -> str:
    return ", ".join(each["role"] for each in roles)


def _unmigrated_dsn() -> str:
    return configured_dsn(None) or start_embedded()


def _database_name() -> str:
    dsn = configured_dsn(None)
    if dsn is None:
        return "the embedded database"
    parts = conninfo_to_dict(dsn)
    name = f"database {parts['dbname']!r}" if "dbname" in parts else "the default database"
    return f"{name} on {parts['host']}" if "host" in parts else name
