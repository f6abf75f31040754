from dataclasses import asdict

from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import aget_object_or_404, get_object_or_404
from django.views.decorators.http import require_POST

from coordinator import AlreadyEnded, AsyncCoordinator
from orders import tasks
from orders.models import Order, Product

MOST_PER_ORDER = 100

aco = AsyncCoordinator()


@require_POST
@transaction.atomic
def save_product(request, sku):
    name, price = request.POST["name"], request.POST["price"]
    Product.objects.update_or_create(sku=sku, defaults={"name": name, "price": price})
    key = f"product:{sku}"
    once_quiet = tasks.reindex.options(unique_key=key, serial_key=key, debounce=2, max_debounce=60)
    return JsonResponse({"job": once_quiet.enqueue(sku, name).id})


@require_POST
@transaction.atomic
def place_order(request):
    product = get_object_or_404(Product, sku=request.POST["product"])
    order = Order.objects.create(product=product, quantity=int(request.POST["quantity"]))

    key = f"order:{order.id}"
    tasks.charge.options(serial_key=key).enqueue(order.id, request.POST["card"])
    invoice = tasks.invoice.options(serial_key=key).enqueue(order.id)
    shipping = tasks.ship.options(serial_key=key).enqueue(order.id)
    order.invoice_job, order.shipping_job = invoice.id, shipping.id
    order.save()

    if order.quantity > MOST_PER_ORDER:
        transaction.set_rollback(True)  # and the jobs go with the order
        return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.id}, status=201)


def show_order(request, id):
    order = get_object_or_404(Order, id=id)
    job = tasks.invoice.job(order.invoice_job)
    invoice = job.result() if job.status().state == "completed" else None
    return JsonResponse({"events": order.story(), "invoice": invoice and asdict(invoice)})


@require_POST
async def approve(request, id):
    order = await aget_object_or_404(Order, id=id)
    try:
        await aco.signal(order.shipping_job, "approval", {"by": request.POST["by"]})
    except AlreadyEnded:
        return JsonResponse({"error": "too late"}, status=409)
    return JsonResponse({})


@require_POST
async def request_export(request):
    job = await tasks.export.options(unique_key="all orders").aenqueue()
    return JsonResponse({"job": job.id})
