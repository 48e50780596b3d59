# The full image has the C compiler that Faust needs on Arm.
FROM python:3.14-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/funnelstream \
    && /opt/funnelstream/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.14-slim-bookworm
COPY --from=build /opt/funnelstream /opt/funnelstream
RUN useradd --uid 10001 --create-home funnelstream && install -d -o funnelstream /data
# Numba would cache compiled code beside the source, where this user cannot write.
ENV PATH=/opt/funnelstream/bin:$PATH \
    FUNNELSTREAM_DATA_DIR=/data \
    NUMBA_CACHE_DIR=/data/numba
USER 10001
WORKDIR /home/funnelstream
VOLUME /data
ENTRYPOINT ["funnelstream"]
CMD ["worker"]
