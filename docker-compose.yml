# A Dask cluster that scores jobs/nightly.toml on its schedule. See docs/operations.md.
#
#   docker compose up --build --scale worker=4
#
# A Dask scheduler runs the code of anyone who can reach it: keep its ports on 127.0.0.1.

name: dasknw

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 10s
  timeout: 5s
  start_period: 60s

services:
  scheduler:
    <<: *service
    command: dask scheduler --host scheduler --port 8786 --dashboard-address scheduler:8787
    ports: ["127.0.0.1:8786:8786", "127.0.0.1:8787:8787"]
    mem_limit: 1g
    healthcheck:
      <<: *health
      test: python -c "import urllib.request as r; r.urlopen('http://scheduler:8787/health')"

  worker:
    <<: *service
    # Dask's limit is below the container's, so that Dask acts first and can say why.
    command: >-
      dask worker tcp://scheduler:8786 --nthreads 2 --memory-limit 1800MiB
      --no-dashboard --dashboard-address 127.0.0.1:8788
    scale: 2
    mem_limit: 2g
    volumes: ["data:/app/demo"]
    depends_on:
      scheduler: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8788/health')"

  # Lays out the flights that the example job reads. Drop it when you mount your own data.
  demo:
    <<: *service
    command: dasknw demo /app/demo
    restart: "no"
    mem_limit: 2g
    volumes: ["data:/app/demo"]

  nightly:
    <<: *service
    command: dasknw schedule /app/jobs/nightly.toml
    environment:
      DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
    stop_grace_period: 30s
    mem_limit: 1g
    volumes: ["data:/app/demo", "state:/app/state", "./jobs:/app/jobs:ro"]
    depends_on:
      demo: { condition: service_completed_successfully }
      worker: { condition: service_healthy }
    healthcheck:
      <<: *health
      # Unhealthy while the latest slot's last attempt has failed.
      test: grep -q '"failed":false' /app/state/dasknw/*.json

volumes:
  data:
  state:
