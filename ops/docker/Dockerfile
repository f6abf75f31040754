# From the root of the repository:  docker build -f ops/docker/Dockerfile -t coordinator .
# For workers and runners, start an image of your own FROM this one, and add your tasks to /app.
FROM python:3.13-slim AS build
COPY pyproject.toml README.md /src/
COPY alembic /src/alembic
COPY sql /src/sql
COPY coordinator /src/coordinator
RUN python -m venv /opt/coordinator && /opt/coordinator/bin/pip install --no-cache-dir /src

FROM python:3.13-slim
COPY --from=build /opt/coordinator /opt/coordinator
RUN useradd --uid 10001 --create-home coordinator
# A container that has no DSN must fail, and not coordinate with itself alone.
ENV PATH=/opt/coordinator/bin:$PATH \
    COORDINATOR_EMBEDDED=off \
    COORDINATOR_LOG_FORMAT=json \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /app
EXPOSE 8080
ENTRYPOINT ["coordinator"]
CMD ["serve", "--host", "0.0.0.0"]
