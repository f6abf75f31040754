"""The public surface as text, and what it takes to break it.

A line is `item: parts in a fixed order | parts in any order`. A part that ends in `!` is required,
so none may be added; `=` gives a default. Every other addition is allowed.
"""

import inspect
import re
import typing
from dataclasses import is_dataclass
from pathlib import Path

import coordinator
import coordinator.testing
from coordinator.cli import COMMANDS, dispatch
from coordinator.db.schema.views import view_columns
from coordinator.service.app import create_app
from coordinator.service.inference import apis, catalog

MODULES = [coordinator, coordinator.testing]
# Users are handed the other classes' instances, and never make one.
CONSTRUCTED = {
    "Coordinator",
    "AsyncCoordinator",
    "Sandbox",
    "Backpressure",
    "JobError",
    "PermanentFailure",
}
PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__len__", "__getitem__"}

FUNCTIONS = """
    select proname, prokind, proretset, format_type(prorettype, null) as result,
        array(select array[name, coalesce(mode::text, 'i'), format_type(type, null),
                pg_get_function_arg_default(p.oid, n::integer)]
            from unnest(proargnames, proargmodes, coalesce(proallargtypes, proargtypes::oid[]))
                with ordinality a (name, mode, type, n) order by n) as arguments,
        array(select level from unnest('{reader,worker,admin}'::text[]) level
            where has_function_privilege('coordinator_' || level, p.oid, 'execute')) as levels
    from pg_proc p where pronamespace = 'coordinator'::regnamespace and proname !~ '^_'
"""
RELATIONS = """
    select relname, relkind, array(
            select attname || ':' || format_type(atttypid, null) from pg_attribute
            where attrelid = c.oid and attnum > 0 and not attisdropped order by attnum) as columns,
        array(select level from unnest('{reader,worker,admin}'::text[]) level where relkind = 'v'
            and has_table_privilege('coordinator_' || level, c.oid, 'select')) as levels
    from pg_class c
    where relnamespace = 'coordinator'::regnamespace and relkind in ('v', 'c') and relname !~ '^_'
"""


def describe(conn):
    items = [*_python(), *_sql(conn), *_commands(), *_routes(), *_environment()]
    lines = {
        f"{item}: {' '.join(map(_word, ordered))} | {' '.join(sorted(set(map(_word, named))))}"
        for item, ordered, named in items
    }
    return "".join(sorted(" ".join(line.split()).removesuffix(" |") + "\n" for line in lines))


def breaks(released, current):
    """What a program written against one description would miss in the other."""
    then, now = _parse(released), _parse(current)

    def has_its_keys(old, new):
        """Options may come under another type's name, if that has them all."""
        before, after = then.get(f"python {old[2:]}"), now.get(f"python {new[2:]}")
        return old[:2] == new[:2] == "**" and before and after and set(before[1]) <= set(after[1])

    for item, (ordered, named) in then.items():
        if item not in now:
            yield f"{item} is gone"
            continue
        new_ordered, new_named = now[item]
        for index, part in enumerate(ordered):
            if not any(_serves(part, each) for each in new_ordered[index : index + 1]):
                yield f"{item}: {part} is no longer at place {index + 1}"
        for part in named:
            if not any(
                _serves(part, each) or has_its_keys(part, each) for each in new_ordered + new_named
            ):
                yield f"{item}: {part} is gone or has changed"
        for part in new_ordered + new_named:
            if part.endswith("!") and part not in ordered + named:
                yield f"{item}: {part} is new and required"


def _serves(old, new):
    return new == old or (old.endswith("!") and new.partition("=")[0] == old[:-1])


def _parse(text):
    items = {}
    for line in text.splitlines():
        item, _, parts = f"{line} ".partition(": ")
        ordered, _, named = f" {parts}".partition(" | ")
        items[item] = ordered.split(), named.split()
    return items


def _word(part):
    short = part.replace("timestamp with time zone", "timestamptz").replace("coordinator.", "")
    return re.sub(r"\s", "_", short.replace("double precision", "float8"))


def _python():
    yield "python coordinator.tables", [], ["metadata", *view_columns()]
    for module in MODULES:
        yield f"python {module.__name__}", [], module.__all__
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from _class(name, value)
            elif inspect.isfunction(value):
                yield from _function(name, value)


def _class(name, kind):
    if typing.is_typeddict(kind):
        keys = [key + "!" * (key in kind.__required_keys__) for key in kind.__annotations__]
        yield f"python {name}", [], keys
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("coordinator")]
    members = {*getattr(kind, "model_fields", ())}
    for base in ours:
        members |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(initialiser := vars(base).get("__init__")) and not is_dataclass(base):
            members |= {*re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(initialiser))}
    public = {each for each in members if not each.startswith("_") or each in PROTOCOLS}
    public -= {"model_config", "model_post_init"}
    methods = {each for each in public if inspect.isroutine(getattr(kind, each, None))}
    facts = public - methods | public & PROTOCOLS
    if issubclass(kind, BaseException):
        facts |= {f"is:{base.__name__}" for base in kind.__mro__[1:-2] if base.__name__[0] != "_"}
        facts |= {f"sqlstate:{code}" for code in [getattr(kind, "sqlstate", None)] if code}
    yield f"python {name}", getattr(kind, "_fields", ()), facts
    if name in CONSTRUCTED:
        yield from _function(f"{name}()", kind)
    for method in methods - PROTOCOLS:
        yield from _function(f"{name}.{method}", getattr(kind, method), bound=True)


def _function(name, function, bound=False):
    ordered, named = [], ["awaited!"] * inspect.iscoroutinefunction(function)
    for each in list(inspect.signature(function).parameters.values())[bound:]:
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            stars = "**" if each.kind == each.VAR_KEYWORD else "*"
            options = next(iter(typing.get_args(each.annotation)), None)
            if typing.is_typeddict(options):
                stars += options.__name__
                yield from _class(options.__name__, options)
            named.append(stars)
        else:
            default = "!" if each.default is each.empty else f"={_literal(each.default)}"
            (named if each.kind == each.KEYWORD_ONLY else ordered).append(each.name + default)
    yield f"python {name}", ordered, named


def _literal(default):
    if default is None:
        return ""
    return repr(default) if isinstance(default, bool | int | float | str | tuple) else "?"


def _sql(conn):
    for row in conn.execute(FUNCTIONS):
        arguments, columns = [], []
        for name, mode, kind, default in row.arguments:
            if mode in "ib":
                shown = re.sub(r"^NULL$", "", (default or "").partition("::")[0])
                arguments.append(f"{name}:{kind}" + ("!" if default is None else f"={shown}"))
            if mode in "obt":
                columns.append(f"{name}:{kind}!")  # `select *` into variables takes no more
        result = "setof " * row.proretset + ("procedure" if row.prokind == "p" else row.result)
        yield f"sql {row.proname}()", arguments, row.levels
        yield f"sql {row.proname}() returns", [f"{result}!", *columns], []
    for row in conn.execute(RELATIONS):
        closed = "!" * (row.relkind == "c")
        yield f"sql {row.relname}", [column + closed for column in row.columns], row.levels
    with conn.transaction(force_rollback=True):
        conn.execute("set local search_path = coordinator")
        options = conn.execute("select _option_specs()").fetchone()[0]
    yield "sql options", [], options


def _commands():
    yield from _command("coordinator", dispatch._root({}))
    for name, (target, _) in COMMANDS.items():
        yield from _command(name, dispatch._load(name, target))


def _command(name, command):
    ordered, named = [], []
    for each in command.params:
        mark = "!" * each.required
        if each.param_type_name == "argument":
            ordered.append(("arguments" if each.nargs < 0 else "argument") + mark)
        else:
            value = "" if each.is_flag or each.count else ":value"
            named += [flag + value + mark for flag in each.opts + each.secondary_opts]
    yield f"command {name}", ordered, named
    for part, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {part}", subcommand)


def _routes():
    description = create_app("postgresql:///unused").openapi()
    schemas = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            item = f"route {method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            given = [each for each in operation.get("parameters", ()) if each["in"] != "path"]
            named = [each["name"] + "!" * each.get("required", False) for each in given]
            body = operation.get("requestBody", {})
            answers = {s: each for s, each in operation["responses"].items() if s[0] == "2"}
            yield (
                item,
                [],
                [*named, *answers, *["body!" if body.get("required") else "body"] * bool(body)],
            )
            yield from _fields(f"{item} <", body.get("content", {}), schemas, "!")
            for answer in answers.values():
                yield from _fields(f"{item} >", answer.get("content", {}), schemas, "")
    yield "route POST /inference", [], apis.INFERENCE_ROUTES | catalog.ROUTES["POST"]
    yield "route GET /inference", [], catalog.ROUTES["GET"]


def _fields(item, node, schemas, mark, within=()):
    """A line for each object at or under a node of a JSON schema."""
    if isinstance(node, list):
        for each in node:
            yield from _fields(item, each, schemas, mark, within)
    elif not isinstance(node, dict) or node.get("$ref", "") in within:
        return
    elif reference := node.get("$ref"):
        target = schemas[reference.rpartition("/")[2]]
        yield from _fields(item, target, schemas, mark, (*within, reference))
    elif properties := node.get("properties"):
        yield item, [], [name + mark * (name in node.get("required", ())) for name in properties]
        for name, each in properties.items():
            yield from _fields(f"{item}.{name}", each, schemas, mark, within)
    else:
        yield from _fields(item, list(node.values()), schemas, mark, within)


def _environment():
    manual = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    source = "".join(path.read_text() for path in Path(coordinator.__path__[0]).rglob("*.py"))
    pattern = re.compile(r"COORDINATOR_[A-Z_]+")
    yield "environment", [], {*pattern.findall(manual)} & {*pattern.findall(source)}
