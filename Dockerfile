# Targets: cpu, the default, and cuda. docs/reference/docker.md lists the arguments and secrets.

# Its apt must offer Python 3.11 or later.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS python
# The server compiles kernels as it runs. It never links with LTO or a sanitizer.
RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install -y -qq --no-install-recommends gcc libc6-dev python3 tini \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* /usr/lib*/gcc/*/*/lto1 /usr/bin/*lto-dump* \
        /usr/lib/gcc/*/*/lib*san.* /usr/lib/*/lib[alt]san.so* /usr/lib/*/libhwasan.so*

FROM python AS builder
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends python3-venv \
    && python3 -m venv /opt/opyard
WORKDIR /source
COPY docker/install.sh pyproject.toml README.md ./
COPY client client
COPY service service

FROM builder AS cuda-packages
ARG CUDA_EXTRA=cuda13
RUN --mount=type=cache,target=/root/.cache/pip \
    --mount=type=secret,id=pip-conf --mount=type=secret,id=ca-bundle \
    case "${CUDA_EXTRA}" in \
        cuda12 | cuda13) sh install.sh ".[cluster,grpc,onnx,postgres,${CUDA_EXTRA}]" ;; \
        *) echo "CUDA_EXTRA must be cuda12 or cuda13." >&2; exit 1 ;; \
    esac

FROM builder AS cpu-packages
RUN --mount=type=cache,target=/root/.cache/pip \
    --mount=type=secret,id=pip-conf --mount=type=secret,id=ca-bundle \
    sh install.sh ".[cluster,grpc,onnx,postgres]"

FROM python AS server
LABEL org.opencontainers.image.title="opyard" \
      org.opencontainers.image.description="A service for array programs"
# `--user UID` runs in group 0, so that group may write the data too.
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home --no-log-init opyard \
    && install -d -o opyard -g root -m 770 /data \
    && install -d /models
COPY --chmod=755 docker/healthcheck.py /usr/local/bin/opyard-healthcheck
# With HOME there, the caches of libraries and drivers land in the volume as well.
ENV PATH=/opt/opyard/bin:${PATH} \
    HOME=/data \
    OPYARD_DATA_DIR=/data \
    OPYARD_HOST=0.0.0.0 \
    OPYARD_HTTP_PORT=8470 \
    OPYARD_GRPC_PORT=8480 \
    OPYARD_MODEL_REPOSITORY=/models
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /data
EXPOSE 8470 8480
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["opyard-healthcheck"]
# PID 1 ignores a signal that it has no handler for, and the server has none while it starts.
ENTRYPOINT ["tini", "-s", "--", "opyard"]
CMD ["serve"]

FROM server AS cuda
COPY --from=cuda-packages /opt/opyard /opt/opyard
# The wheels bring the CUDA libraries, and the NVIDIA Container Toolkit brings the host's driver.
# Some Kubernetes hosts mount that at /usr/local/nvidia instead.
ENV OPYARD_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM server AS cpu
COPY --from=cpu-packages /opt/opyard /opt/opyard
