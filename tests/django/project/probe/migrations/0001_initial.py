from django.db import migrations, models

from coordinator.django import co


def register(apps, schema_editor):
    co.register_resource("from_a_migration", 1)


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Note",
            [
                ("id", models.BigAutoField(primary_key=True)),
                ("text", models.TextField(unique=True)),
            ],
        ),
        migrations.RunPython(register),
    )
