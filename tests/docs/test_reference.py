import os
import re

import sqlalchemy

from tests.docs.reference import COLUMNS, FUNCTIONS, ROOT, generated


def test_everything_public_has_a_comment(sql):
    columns = sql.execute(COLUMNS).fetchall()
    assert {row.name for row in sql.execute(FUNCTIONS) if not row.comment} == set()
    assert {row.view for row in columns if not row.view_comment} == set()
    assert {(row.view, row.name) for row in columns if not row.comment} == set()


def test_the_reference_is_current(sql):
    for path, text in generated(sql).items():
        if os.environ.get("WRITE_REFERENCE"):
            path.write_text(text)
        assert path.read_text() == text, "run `make reference`"


def test_sqlalchemy_reads_every_view(sql, dsn, connect):
    from coordinator.tables import history, metadata

    sql.execute("select coordinator.cancel(coordinator.enqueue('t', '{\"n\": 1}'))")
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: connect(dsn, autocommit=False)
    )
    with engine.connect() as conn:
        for table in metadata().tables.values():
            conn.execute(table.select()).all()
        query = sqlalchemy.select(history.c.state).where(history.c.args["n"].as_integer() == 1)
        assert conn.scalar(query) == "cancelled"
    assert metadata("jobs").tables["jobs.hourly_use"].schema == "jobs"


def test_links_in_the_manual_lead_somewhere():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("ops/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
