# docker compose up                   the CPU server, on 127.0.0.1:8470
# docker compose up opyard-gpu        the GPU server, on 127.0.0.1:8471
# docker compose --profile gpu up     both
# docker compose up opyard-postgres   a server on PostgreSQL, on 127.0.0.1:8472. Set POSTGRES_PASSWORD.
# docker compose up opyard-cluster    a server with two Dask workers, on 127.0.0.1:8473
#
# gRPC is 10 above each of those ports. Set OPYARD_MODELS to a folder in Triton's layout, as ./models.
# Each has its own volume and its own tokens. Set OPYARD_ADMIN_TOKEN to choose one for all, or run
# docker compose exec opyard opyard admin-token
name: opyard

x-server: &server
  environment:
    - OPYARD_ADMIN_TOKEN
  restart: unless-stopped
  stop_grace_period: 30s # longer than the server takes to finish its running calls
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true

# With no folder given, this is an empty volume.
x-models: &models ${OPYARD_MODELS:-no-models}:/models:ro

# Compose builds services in parallel, so each has an image tag of its own.
x-cluster: &cluster
  <<: *server
  profiles: [cluster]
  pull_policy: build
  build:
    context: .
    target: cpu

# Whoever reaches a Dask port can run code there, so only the server shares their network.
x-dask: &dask
  <<: *cluster
  entrypoint: [tini, -s, --, dask]
  environment:
    - DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL=30s
  healthcheck:
    disable: true
  networks: [dask]

services:
  opyard:
    <<: *server
    image: opyard:cpu
    pull_policy: build
    build:
      context: .
      target: cpu
    ports:
      - 127.0.0.1:${OPYARD_CPU_PORT:-8470}:8470
      - 127.0.0.1:${OPYARD_CPU_GRPC_PORT:-8480}:8480
    volumes:
      - data:/data
      - *models

  opyard-gpu:
    <<: *server
    profiles: [gpu]
    image: opyard:cuda
    pull_policy: build
    build:
      context: .
      target: cuda
      args:
        CUDA_EXTRA: ${CUDA_EXTRA:-cuda13}
    ports:
      - 127.0.0.1:${OPYARD_GPU_PORT:-8471}:8470
      - 127.0.0.1:${OPYARD_GPU_GRPC_PORT:-8481}:8480
    volumes:
      - gpu-data:/data
      - *models
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  opyard-postgres:
    <<: *server
    profiles: [postgres]
    image: opyard:postgres
    pull_policy: build
    build:
      context: .
      target: cpu
    environment:
      - OPYARD_ADMIN_TOKEN
      - OPYARD_DATABASE=postgresql://opyard@postgres/opyard
      - PGPASSWORD=${POSTGRES_PASSWORD:-}
    depends_on:
      postgres:
        condition: service_healthy
    networks: [default, database]
    ports:
      - 127.0.0.1:${OPYARD_POSTGRES_PORT:-8472}:8470
      - 127.0.0.1:${OPYARD_POSTGRES_GRPC_PORT:-8482}:8480
    volumes:
      - replica-data:/data
      - *models

  postgres:
    profiles: [postgres]
    image: postgres:17
    # The image refuses an empty password. Requiring one here would stop the other profiles too.
    environment:
      - POSTGRES_USER=opyard
      - POSTGRES_PASSWORD=${POSTGRES_PASSWORD:-}
    # By TCP, since the server that sets up a new volume listens only on its socket.
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=opyard]
      interval: 5s
      start_period: 60s
    restart: unless-stopped
    networks: [database]
    volumes:
      - postgres-data:/var/lib/postgresql/data

  opyard-cluster:
    <<: *cluster
    image: opyard:cluster
    environment:
      - OPYARD_ADMIN_TOKEN
      - OPYARD_CLUSTER=tcp://scheduler:8786
    depends_on: [scheduler, worker]
    networks: [default, dask]
    ports:
      - 127.0.0.1:${OPYARD_CLUSTER_PORT:-8473}:8470
      - 127.0.0.1:${OPYARD_CLUSTER_GRPC_PORT:-8483}:8480
    volumes:
      - cluster-data:/data
      - *models

  scheduler:
    <<: *dask
    image: opyard:scheduler
    command: [scheduler, --port=8786, --no-dashboard]

  worker:
    <<: *dask
    image: opyard:worker
    command:
      - worker
      - tcp://scheduler:8786
      - --no-dashboard
      - --nthreads=${OPYARD_WORKER_THREADS:-1}
      - --memory-limit=${OPYARD_WORKER_MEMORY:-auto}
      - --local-directory=/data
    deploy:
      replicas: ${OPYARD_WORKERS:-2}
    volumes:
      - worker-data:/data

networks:
  dask:
    internal: true
  database:
    internal: true

volumes:
  cluster-data:
  data:
  gpu-data:
  no-models:
  replica-data:
  postgres-data:
  worker-data:
