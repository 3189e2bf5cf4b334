import os

from psycopg.conninfo import conninfo_to_dict

_url = conninfo_to_dict(os.environ["TAILBOX_DATABASE_URL"])

INSTALLED_APPS = ["examples.django_shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": _url.pop("dbname"), "OPTIONS": _url}}
