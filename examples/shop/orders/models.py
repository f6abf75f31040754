from django.db import models


class Product(models.Model):
    sku = models.SlugField(primary_key=True)
    name = models.TextField()
    price = models.DecimalField(max_digits=8, decimal_places=2)
    search_text = models.TextField(default="")


class Order(models.Model):
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    invoice_number = models.IntegerField(null=True, unique=True)
    invoice_job = models.BigIntegerField(null=True)
    shipping_job = models.BigIntegerField(null=True)

    @property
    def total(self):
        return self.product.price * self.quantity

    def story(self):
        return list(self.events.order_by("id").values_list("text", flat=True))


class Event(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="events")
    text = models.TextField()


class Alert(models.Model):
    job = models.BigIntegerField(unique=True)
    task = models.TextField()
    reason = models.TextField()
