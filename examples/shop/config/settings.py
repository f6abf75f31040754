import os

import django
from psycopg.conninfo import conninfo_to_dict

database = conninfo_to_dict(os.environ["SHOP_DSN"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": database.pop("dbname"),
        "OPTIONS": database,
    }
}
INSTALLED_APPS = ["coordinator.django", "orders"]
COORDINATOR = {
    "RESOURCES": {"reports": {"capacity": 1}},
    "LEASE_TTL": float(os.environ.get("SHOP_LEASE_TTL", "30")),
}

if django.VERSION >= (6,):
    TASKS = {"default": {"BACKEND": "coordinator.django.TaskBackend", "QUEUES": ["mail"]}}

ROOT_URLCONF = "config.urls"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
SECRET_KEY = "only an example"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
