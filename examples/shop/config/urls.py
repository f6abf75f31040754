from django.urls import path
from orders import views

urlpatterns = [
    path("products/<slug:sku>", views.save_product),
    path("orders", views.place_order),
    path("orders/<int:id>", views.show_order),
    path("orders/<int:id>/approval", views.approve),
    path("exports", views.request_export),
]
