class Clock:
    """Freezes the kernel's one clock, for every session of a database."""

    def __init__(self, conn):
        self._conn = conn
        conn.execute("""
            create table public.test_clock as select clock_timestamp() as now;
            alter table public.test_clock replica identity full;
            grant select on public.test_clock to public;
            create or replace function coordinator._now() returns timestamptz
            language sql volatile as 'select now from public.test_clock';
        """)

    @property
    def now(self):
        return self._conn.execute("select now from public.test_clock").fetchone()[0]

    def advance(self, seconds):
        """Move the clock, and return the new time."""
        query = "update public.test_clock set now = now + %s * interval '1 second' returning now"
        return self._conn.execute(query, [seconds]).fetchone()[0]
