# Build from the repository's root: docker build -f docker/Dockerfile -t driftgate .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md /source/
COPY proxy /source/proxy
COPY policies /source/policies
RUN python -m venv /opt/driftgate \
    && /opt/driftgate/bin/pip install --no-cache-dir "/source[postgres]" \
    && /opt/driftgate/bin/pip uninstall --yes pip
COPY docker/healthcheck.py /opt/driftgate/

FROM python:3.12-slim
COPY --from=build /opt/driftgate /opt/driftgate
RUN useradd --uid 10001 --create-home --home-dir /data driftgate
# Each BLAS thread reserves memory, and numpy would start one for every core of the host.
ENV PATH=/opt/driftgate/bin:$PATH OPENBLAS_NUM_THREADS=1
USER 10001
WORKDIR /data
# Both listeners stay on loopback until DRIFTGATE_LISTEN and DRIFTGATE_ADMIN say otherwise.
EXPOSE 8400 8401
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s CMD ["python", "/opt/driftgate/healthcheck.py"]
ENTRYPOINT ["driftgate"]
CMD ["serve"]
