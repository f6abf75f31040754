"""The scarce things of a run. The harness sets them up and the checker holds the record to them."""

LEASE_TTL = 2.0
CALL_TIMEOUT = 3.0
TENANTS = ["acme", "globex", "initech"]
KEYED, LOCKS, LAB = "keyed", "coordinator:locks", "lab"
PROVIDER, HOSTED = "runtime:cloud", "hosted"  # a remote runtime, and its model
LAB_HOSTS = ["worker-1", "worker-2"]

RESOURCES = {
    "bulk": {"capacity": 400},  # no gate, so jobs go in batches
    "solo": {"capacity": 1},
    "cpu": {"capacity": 4},  # weights; resized as the run goes
    "gpu": {"capacity": 4, "per_host": 2},
    "licence": {"capacity": 2},  # taken together with gpu, in either order
    "render": {"capacity": 3, "tenant_limit": 2, "fair_share": True, "max_depth": 200},
    "api": {"capacity": 6},  # rates
    "paid": {"capacity": 3},  # a budget of its own, raised as the run goes
    # All of those at once, and the same budget.
    "mixed": {"capacity": 5, "per_host": 3, "tenant_limit": 3, "fair_share": True},
    "builds": {"capacity": 2},  # runners
    "inference": {"unlimited": True, "aging": "off"},  # models and plain memory
    PROVIDER: {"unlimited": True},
    KEYED: {"capacity": 8},  # serial keys, unique keys, signals and on_failure
    LAB: {"per_host": 2, "backfill": True, "aging": "off"},  # with preemption and gangs
    LOCKS: {"unlimited": True},  # which its first use makes
}
WORKED = ["solo", "cpu", "gpu", "licence", "render", "api", "paid", "mixed"]
COUNTED = ["solo", "cpu", "licence"]  # each of their slots guards a counter

SERIAL = {"order": 1, "account": 1, "crawl": 3}  # each key's limit
LOCK_NAMES = ["ledger", "report"]  # each guards a counter too
FAREWELL = "farewell"  # the signal that ends a job whose sender has gone

# The unit, whether it is per tenant, the amount a second, and the burst.
RATES = {
    "api": [("requests", False, 12, 3), ("tokens", False, 500, 200), ("requests", True, 6, 2)],
    "mixed": [("tokens", False, 200, 120), ("requests", True, 2, 1)],
}
BUDGET, CALLS_BUDGET = "spend", "calls"
# No such request reports more than 2. Its tenant is no workspace, which would have a debt apart.
WITHOUT_COST = {"tenant": TENANTS[1], "metadata": {"usd": 2, "guess": 1}}
PRICES, USAGE = (1, 2), (12, 3)  # of every call's input and output: usd a token, and tokens

MODEL_HOST = "worker-1"
MEMORY = 10_000
MODELS = {"small": 3_000, "medium": 4_000, "large": 6_000}
PARALLEL = 2
