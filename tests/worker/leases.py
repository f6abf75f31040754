from tests.support import wait_until

# Long enough that a worker on a loaded machine still renews in time.
LEASE = 2


def wait_lease_lengths(co, sql, job, lengths, lease=LEASE):
    """Keep running recovery until the job has held one lease for that many lease lengths."""
    query = "select extract(epoch from now() - admitted_at) from coordinator.leases where id = %s"

    def held_long_enough():
        co.recover()
        held = sql.execute(query, [job.id]).fetchone()
        assert held, "the lease is gone"
        return held[0] > lengths * lease

    wait_until(held_long_enough, timeout=60, interval=0.2)
