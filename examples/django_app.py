"""A Django project in one file, which saves an order and its job in one transaction.

export COORDINATOR_DSN="$(coordinator db url)"    # or your own, after `coordinator db upgrade`
python examples/django_app.py setup
python examples/django_app.py runserver &
coordinator worker examples/django_app.py &
curl localhost:8000/orders -d item=lamp -d quantity=2
"""

import sys

import django
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import connection, models, transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST
from psycopg.conninfo import conninfo_to_dict

from coordinator import Coordinator, current_job

STOCK = 10

co = Coordinator()

# The application's tables and the coordinator schema must be in one database.
parts = conninfo_to_dict(co.dsn)
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    SECRET_KEY="only an example",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": parts.pop("dbname"),
            "OPTIONS": parts,
        }
    },
)
django.setup()


class Order(models.Model):
    item = models.TextField()
    quantity = models.IntegerField()
    invoiced = models.BooleanField(default=False)

    class Meta:
        app_label = "shop"


@co.task(max_attempts=5)
def invoice(order_id: int) -> None:
    with transaction.atomic():
        current_job().assert_fence(connection)  # a worker that lost the job writes nothing
        Order.objects.filter(id=order_id).update(invoiced=True)


@require_POST
def place_order(request):
    with transaction.atomic():
        order = Order.objects.create(
            item=request.POST["item"], quantity=int(request.POST["quantity"])
        )
        job = invoice.options(conn=connection).enqueue(order.id)
        if order.quantity > STOCK:
            transaction.set_rollback(True)  # and the job goes with the order
            return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.id, "job": job.id}, status=201)


def show_order(request, order_id):
    order = get_object_or_404(Order, id=order_id)
    return JsonResponse({"item": order.item, "invoiced": order.invoiced})


urlpatterns = [path("orders", place_order), path("orders/<int:order_id>", show_order)]

if __name__ == "__main__":
    if sys.argv[1:] == ["setup"]:
        with connection.schema_editor() as editor:
            editor.create_model(Order)
    else:
        execute_from_command_line()
