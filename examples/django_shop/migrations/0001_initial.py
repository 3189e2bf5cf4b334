from django.db import migrations, models

import tailbox


class Migration(migrations.Migration):
    operations = (
        # After upgrading tailbox, add another migration with just this operation.
        migrations.RunSQL(tailbox.schema_sql()),
        migrations.CreateModel("Order", [("id", models.BigAutoField(primary_key=True)), ("sku", models.TextField())]),
        migrations.CreateModel(
            "Sales", [("sku", models.TextField(primary_key=True)), ("sold", models.IntegerField(default=0))]
        ),
    )
