from django.db import models


class Order(models.Model):
    sku = models.TextField()


class Sales(models.Model):
    sku = models.TextField(primary_key=True)
    sold = models.IntegerField(default=0)
