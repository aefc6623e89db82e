# One image for the controller, the worker and the CLI.
ARG RUST_IMAGE=rust:1.100-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
# A folder in RUST_IMAGE that already holds the two binaries. Nothing is compiled then.
ARG PREBUILT=
WORKDIR /src
COPY . .
RUN { [ -n "$PREBUILT" ] || cargo build --profile dist --locked --bins; } \
 && cd "${PREBUILT:-target/dist}" && install -D -t /out fleetcap fleetcap-worker

FROM ${BASE_IMAGE}
RUN dpkg -s ca-certificates curl tini >/dev/null 2>&1 || { \
      apt-get update && apt-get install -y --no-install-recommends ca-certificates curl tini \
      && rm -rf /var/lib/apt/lists/*; }
RUN useradd --uid 65532 --home-dir /var/lib/fleetcap fleetcap \
 && install -d -m 700 -o fleetcap -g fleetcap /var/lib/fleetcap
COPY --from=build /out/ /usr/local/bin/
COPY deploy/supervise-worker /usr/local/bin/
ENV FLEETCAP_DATA_DIR=/var/lib/fleetcap
# A worker needs root instead, in order to reach other users' processes.
USER 65532
EXPOSE 7400 7401
# -s reaps orphans also where the container shares another's pids, and so tini is not pid 1.
ENTRYPOINT ["tini", "-s", "--"]
CMD ["fleetcap", "--help"]
