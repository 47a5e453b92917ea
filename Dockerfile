# The CUDA libraries come from pip: version 13 for torch, and 12 for faiss-gpu.
FROM python:3.14-slim

# diffcp is compiled from C++ during the build, and Triton compiles a C launcher at run time.
# Debian withdraws old versions, so these have no pins.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make tini \
    && rm -rf /var/lib/apt/lists/*

RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# The dependencies come first, so that a change to the source does not install them again.
WORKDIR /opt/subcat/source
COPY constraints.txt ./
RUN python -m pip install --no-cache-dir --requirement constraints.txt

COPY pyproject.toml README.md ./
COPY conf conf
COPY subcat_torch subcat_torch
RUN python -m pip install --no-cache-dir --no-build-isolation --no-index \
    --constraint constraints.txt ".[gpu]"
COPY train.py eval.py /opt/subcat/

# Open to all, for any other --user and whatever the checkout's umask was.
RUN useradd --uid 10001 --no-create-home --home-dir /cache subcat \
    && install --directory --mode 777 /data /cache /runs \
    && chmod --recursive a+rX /opt/subcat /opt/venv/lib/*/site-packages/subcat_torch
# torch asks for the user's name, which a uid from --user does not have.
ENV USER=subcat \
    HOME=/cache \
    SUBCAT_CACHE=/cache/subcat \
    HF_HOME=/cache/huggingface \
    TORCH_HOME=/cache/torch \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    PYTHONUNBUFFERED=1
VOLUME ["/data", "/cache", "/runs"]
USER 10001

# From here, the default out=runs/DATE_TIME lies on the volume.
WORKDIR /
# As process 1, Python would not end on docker stop, nor collect a sweep's orphaned workers.
ENTRYPOINT ["tini", "-g", "--", "python", "/opt/subcat/train.py"]
