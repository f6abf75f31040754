"""$PROBE_DSN is the real database, and $PROBE_SETTINGS is Python that changes what is here."""

import os

import django
import elder  # noqa: F401 (makes a client before Django is set up)
from psycopg.conninfo import conninfo_to_dict

options = conninfo_to_dict(os.environ["PROBE_DSN"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": options.pop("dbname"),
        "OPTIONS": options,
        "CONN_MAX_AGE": 600,
    }
}
INSTALLED_APPS = ["probe", "coordinator.django"]
COORDINATOR = {"RESOURCES": {"narrow": {"capacity": 1}}}
SECRET_KEY = "only for tests"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
if django.VERSION >= (6,):
    TASKS = {
        "default": {"BACKEND": "coordinator.django.TaskBackend", "QUEUES": ["default", "mail"]},
        "patient": {
            "BACKEND": "coordinator.django.TaskBackend",
            "QUEUES": [],
            "OPTIONS": {"max_attempts": 3, "backoff": 60},
        },
    }

exec(os.environ.get("PROBE_SETTINGS", ""))
