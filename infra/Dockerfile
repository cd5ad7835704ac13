# docker build --file infra/Dockerfile --tag REGISTRY/pnpscale:TAG .
# CUDA 13.2 is what the pinned torch was built for. The devel image has nvcc, which DeepSpeed asks for its version.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04
COPY --from=ghcr.io/astral-sh/uv:0.14.1 /uv /usr/local/bin/

# The autoscaler sets up workers with rsync and ssh, and KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates openssh-client rsync wget \
    && rm -r /var/lib/apt/lists

ENV UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN uv venv --python 3.14 /opt/venv

# Dependencies first, so that a change to the code rebuilds only the last layer.
WORKDIR /opt/pnpscale
COPY pyproject.toml constraints.txt infra/requirements.txt ./
RUN uv pip install --constraint constraints.txt --requirement pyproject.toml --requirement requirements.txt
COPY README.md ./
COPY configs configs
COPY pnpscale pnpscale
RUN uv pip install --no-deps .

# `ray job stop` otherwise leaves a job 3 s to save.
ENV RAY_JOB_STOP_WAIT_TIME_S=120 RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
WORKDIR /root
