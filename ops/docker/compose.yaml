# PostgreSQL and the service on one machine, with the dashboard at http://127.0.0.1:8080.
#
#     export POSTGRES_PASSWORD=...    # keep it: the volume remembers the first one
#     docker compose up --detach
#     docker compose run --rm service token create --kind operator
name: coordinator

x-coordinator: &coordinator
  build:
    context: ../..
    dockerfile: ops/docker/Dockerfile
  init: true
  environment:
    COORDINATOR_DSN: postgresql://coordinator@postgres/coordinator
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: coordinator
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      # Over TCP, which stays closed while the image sets up a new cluster.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, coordinator]
      interval: 2s
      retries: 30

  upgrade:
    <<: *coordinator
    command: [db, upgrade]
    depends_on:
      postgres:
        condition: service_healthy

  service:
    <<: *coordinator
    command: [serve, --host, 0.0.0.0]
    restart: unless-stopped
    stop_grace_period: 15s
    ports:
      - 127.0.0.1:8080:8080
    depends_on:
      upgrade:
        condition: service_completed_successfully
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]
      interval: 10s

volumes:
  data:
