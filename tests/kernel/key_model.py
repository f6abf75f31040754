"""The model's serial keys and unique keys."""

from math import inf


def same_line(request, other):
    return request.serial_key is not None and request.serial_key == other.serial_key


def pass_turns(model, request, gone, since=-inf):
    """Give the turn to as many as may have it in this request's line. They queue as of `since`."""
    line = [r for r in model.waiting if r.in_line and same_line(request, r)]
    for first in sorted(line, key=lambda r: r.id):
        if first.task is None and first.options["owner"] in gone:
            continue
        holders = [r for r in model.live() if not r.in_line and same_line(first, r)]
        limit = min(r.options.get("serial_limit", 1) for r in [first, *holders])
        if len(holders) >= limit or first.is_overdue(model.now):
            return
        first.in_line, first.delayed = False, first.ready_at > model.now
        first.queued_at = max(first.queued_at, since)


def stand_in(model, enqueue):
    """The job that has this enqueue's unique key, and has yet to start."""
    same = (r for r in model.waiting if r.attempt == 1 and r.unique_key == enqueue.unique_key)
    return next(same, None) if enqueue.unique_key else None


def merge(job, enqueue, now):
    if "debounce" not in enqueue.options:
        ready_at = min(job.ready_at, enqueue.ready_at)
    elif enqueue.id > max(job.id, job.args_from):
        job.args, job.args_from = enqueue.args, enqueue.id
        ready_at = min(enqueue.ready_at, job.enqueued_at + enqueue.options.get("max_debounce", inf))
    else:
        ready_at = job.ready_at
    job.merged += 1
    job.deadline = max(job.deadline + ready_at - job.ready_at, enqueue.deadline)
    if ready_at != job.ready_at:
        job.ready_at = job.queued_at = job.run_at = ready_at
    job.delayed = ready_at > now
