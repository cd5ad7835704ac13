# docker build --file infra/Dockerfile --tag REGISTRY/pnpscale:TAG .
# FABRIC is NCCL's network plugin: efa for AWS, gib for GCP's machines with RDMA, or none.
ARG FABRIC=efa

# CUDA 13.2 is what the pinned torch was built for. The devel image has nvcc, which DeepSpeed asks for its version.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04 AS none
COPY --from=ghcr.io/astral-sh/uv:0.14.1 /uv /usr/local/bin/

# The autoscaler sets up workers with rsync and ssh, and KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates openssh-client rsync wget \
    && rm -r /var/lib/apt/lists

# Without an EFA device, NCCL falls back to sockets. The host has the kernel module. Without --disable-ngc the
# installer takes this image for one of NVIDIA's that already has the libraries.
FROM none AS efa
RUN cd /tmp \
    && wget --quiet --output-document=- https://efa-installer.amazonaws.com/aws-efa-installer-1.51.0.tar.gz | tar xz \
    && cd aws-efa-installer \
    && apt-get update \
    && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --skip-mpi --no-verify --disable-ngc \
    && test -e /opt/amazon/ofi-nccl/lib/libnccl-net.so \
    && rm -r /tmp/aws-efa-installer /var/lib/apt/lists
ENV LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:$LD_LIBRARY_PATH

# The plugins alone, since torch brings its own NCCL.
FROM none AS gib
RUN wget --quiet --output-document=/etc/apt/keyrings/google.asc https://packages.cloud.google.com/apt/doc/apt-key.gpg \
    && echo 'deb [signed-by=/etc/apt/keyrings/google.asc] https://packages.cloud.google.com/apt gpudirect-gib-apt main' \
        >/etc/apt/sources.list.d/gib.list \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers nccl-gib-plugins \
    && rm -r /var/lib/apt/lists

FROM $FABRIC
ENV UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN uv venv --python 3.14 /opt/venv

# Dependencies first, so that a change to the code rebuilds only the last layer.
WORKDIR /opt/pnpscale
COPY pyproject.toml constraints.txt infra/requirements.txt ./
RUN uv pip install --constraint constraints.txt --requirement pyproject.toml --extra onnx \
    --requirement requirements.txt
COPY README.md ./
COPY configs configs
COPY pnpscale pnpscale
RUN uv pip install --no-deps .

# `ray job stop` otherwise leaves a job 3 s to save.
ENV RAY_JOB_STOP_WAIT_TIME_S=120 RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
WORKDIR /root
