# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t repertory:cpu .
#   docker build -f docker/Dockerfile --target cuda -t repertory:cuda .
# Reverb and Launchpad exist for Python 3.10 on x86-64 alone.
FROM python:3.10-slim-bookworm AS base
RUN useradd --create-home --uid 1000 repertory && install -d -o repertory -g repertory /runs
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY repertory /src/repertory
RUN pip install --no-cache-dir -c /src/constraints.txt /src
WORKDIR /runs
ENTRYPOINT ["repertory"]
CMD ["doctor"]

# JAX's wheels bring CUDA's libraries, which on Python 3.10 are CUDA 12's. The host brings the driver.
FROM base AS cuda
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[cuda]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

FROM base AS cpu
USER 1000:1000
