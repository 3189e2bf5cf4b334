"""DJANGO_SETTINGS_MODULE=examples.django_shop.settings tailbox consume examples.django_shop.events:consumer"""

from django.db import connection, transaction
from django.db.models import F

import tailbox
from examples.django_shop.models import Order, Sales


def place_order(sku: str) -> Order:
    with transaction.atomic():
        order = Order.objects.create(sku=sku)
        tailbox.emit(connection, "order", order.pk, "OrderPlaced", {"sku": sku})
    return order


consumer = tailbox.Consumer("sales", aggregates=["order"], orm="django")


@consumer.on("OrderPlaced")
def count_sale(event: tailbox.Event, tx: tailbox.Tx) -> None:
    if not Sales.objects.filter(sku=event.payload["sku"]).update(sold=F("sold") + 1):
        Sales.objects.create(sku=event.payload["sku"], sold=1)
