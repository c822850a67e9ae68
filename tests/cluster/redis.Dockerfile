# Stands in for the chart's Valkey image, which would need a registry.
ARG RUST_IMAGE=rust:1.95-bookworm

FROM ${RUST_IMAGE} AS build
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends redis-tools
# One program is both the checker and the server, by the name that it is called by.
RUN mkdir /image && cp /usr/bin/redis-check-rdb /image/redis-server \
 && ldd /image/redis-server | grep -o '/[^ ]*' | xargs cp --parents -t /image

FROM scratch
COPY --from=build /image /
ENTRYPOINT ["/redis-server"]
