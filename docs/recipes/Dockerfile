# From the repository's root: docker build -f docs/recipes/Dockerfile -t ascua .
# JAX's wheels bring CUDA with them, so the host needs only a driver for CUDA 13 and NVIDIA's container toolkit.
FROM python:3.12-slim-bookworm

# InfiniBand's user-space libraries, without which NCCL falls back to TCP between hosts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir "/source[cuda]" && rm -rf /source

# Mount a volume here to keep downloads and compiled programs between starts.
ENV XDG_CACHE_HOME=/cache
EXPOSE 8000
ENTRYPOINT ["ascua"]
CMD ["serve", "--host", "0.0.0.0"]
