"""An application with a tracer, which a process can set only once. Spans go to $SPANS."""

import logging
import os
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from coordinator import Coordinator, current_job

provider = TracerProvider()
exporter = ConsoleSpanExporter(
    out=Path(os.environ["SPANS"]).open("a"),  # noqa: SIM115
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("app")
co = Coordinator()


@co.task(max_attempts=2, backoff=0)
def flaky():
    logging.getLogger("app").warning("attempt %d", current_job().attempt)
    if current_job().attempt == 1:
        raise ValueError("not yet")


@co.task(process=True)
def isolated():
    pass


@co.task
async def parent():
    with tracer.start_as_current_span("inside"):
        await current_job().aspawn("child", isolated)


if __name__ == "__main__":
    with tracer.start_as_current_span("request"):
        flaky.enqueue()
        co.enqueue_many("parent", [{}])
