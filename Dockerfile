# A worker's image, for CPUs or GPUs. PyTorch's wheels bring CUDA's libraries, and the host gives the driver.
#
#   docker build --tag tokenloom:gpu .
#   docker build --tag tokenloom:cpu --build-arg TORCH=cpu .
ARG BASE=python:3.12-slim
FROM ${BASE}

# git reads checkouts, and the compilers serve torch.compile.
RUN apt-get update && apt-get install --yes --no-install-recommends git gcc g++ && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH \
    DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false

# A build of PyTorch, such as cpu or cu128. Without one it is the package index's own.
ARG TORCH=
ARG EXTRAS=vision,gguf
COPY . /opt/tokenloom
RUN python3 -m venv /opt/venv && pip install --no-cache-dir uv \
    && uv pip install --python /opt/venv/bin/python --no-cache --compile-bytecode ${TORCH:+--torch-backend $TORCH} \
        --constraint /opt/tokenloom/constraints.txt "/opt/tokenloom[${EXTRAS}]"

RUN useradd --create-home --uid 1000 tokenloom
USER 1000
WORKDIR /home/tokenloom
CMD ["tokenloom", "--help"]
