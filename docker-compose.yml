# docker compose up                 the CPU server, on 127.0.0.1:8470
# docker compose up opyard-gpu      the GPU server, on 127.0.0.1:8471
# docker compose --profile gpu up   both
#
# Each has its own volume, and prints its own token at its first start. Set OPYARD_ADMIN_TOKEN to
# choose one for both.
name: opyard

x-server: &server
  environment:
    - OPYARD_ADMIN_TOKEN
  restart: unless-stopped
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true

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
    volumes:
      - data:/data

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
    volumes:
      - gpu-data:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  data:
  gpu-data:
