# podman build -t localspec .
# The base brings the HIP runtime. Without an AMD card a small one will do: --build-arg BASE=docker.io/ubuntu:24.04
ARG BASE=docker.io/rocm/dev-ubuntu-24.04:latest

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md models.toml ./
COPY kernels kernels
COPY systemd systemd
COPY localspec localspec
RUN python3 -m venv /opt/localspec && /opt/localspec/bin/pip install --no-cache-dir .

FROM python
COPY --from=build /opt/localspec /opt/localspec
# Downloads, conversions and models.toml all go under HOME.
ENV HOME=/data PATH=/opt/localspec/bin:$PATH
VOLUME /data
EXPOSE 9931
ENTRYPOINT ["localspec"]
CMD ["serve", "--host", "0.0.0.0", "--api-key-file", "/run/secrets/localspec-api-key"]
