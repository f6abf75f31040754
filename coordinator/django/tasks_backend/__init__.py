"""The backend for Django 6's `django.tasks`."""

import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured(
        f"coordinator.django.TaskBackend needs Django 6 or later, and this is {django.__version__}"
    )
