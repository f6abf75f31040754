"""Django's own tasks, in a module that no worker imports as it starts."""

from django.tasks import task

from probe.models import Note


class OutOfInk(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(queue_name="mail")
async def note(text):
    await Note.objects.acreate(text=text)
    return await Note.objects.acount()


@task
def fail():
    raise OutOfInk("two\nlines")


@task
def wrap(kind):
    try:
        raise KeyError("first")
    except KeyError as error:
        group = ExceptionGroup("both", [error, OutOfInk()])
        raise (group if kind == "group" else ValueError("x\n\nValueError")) from error


@task
def unstorable():
    return float("nan")


@task(takes_context=True, backend="patient")
def third_time_lucky(context, text):
    result = context.task_result
    if context.attempt < 3:
        raise OutOfInk(text)
    return [result.id, result.status, result.args, len(result.errors)]
