# octavo on CPUs:  docker build -t octavo .
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY csrc csrc
COPY src src
ARG EXTRAS=audio,otel
RUN python -m venv /opt/octavo && /opt/octavo/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/octavo /opt/octavo
COPY deploy/healthcheck.py /opt/octavo/healthcheck.py
# Every user's home is /root, where command lines written for vLLM mount the cache.
RUN install -d -m 1777 /root /root/.cache
# A published port does not reach the container's loopback, and USER names an id that /etc/passwd lacks.
ENV PATH=/opt/octavo/bin:$PATH HOME=/root USER=octavo OCTAVO_DEFAULT_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["python", "/opt/octavo/healthcheck.py"]
ENTRYPOINT ["octavo", "serve"]
