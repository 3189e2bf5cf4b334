"""Imported only in the process in which Django is configured."""

from django.db import models


class Account(models.Model):
    aggregate = models.TextField(primary_key=True)
    history = models.TextField(default="")

    class Meta:
        app_label, db_table, managed = "differential", "accounts", False


class Entry(models.Model):
    id = models.BigAutoField(primary_key=True)
    aggregate = models.TextField()
    n = models.IntegerField(null=True)

    class Meta:
        app_label, db_table, managed = "differential", "entries", False


class Wallet(models.Model):
    """Read from the replica."""

    aggregate = models.TextField(primary_key=True)
    balance = models.IntegerField(default=0)

    class Meta:
        app_label, db_table, managed = "differential", "wallets", False


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "replica" if model is Wallet else None

    def db_for_write(self, model, **hints):
        return "default"
