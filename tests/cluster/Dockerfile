# The tests' apps and clients. It has busybox, and no /bin/sh.
ARG RUST_IMAGE=rust:1.95-bookworm

FROM ${RUST_IMAGE} AS build
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends busybox-static
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY benches/*.rs benches/
COPY tests/cluster/peer tests/cluster/peer
RUN cargo rustc --locked --example peer -- -C target-feature=+crt-static \
 && strip -o /peer "${CARGO_TARGET_DIR:-target}/debug/examples/peer"

FROM scratch
COPY --from=build /peer /bin/busybox /
USER 1000
ENTRYPOINT ["/peer"]
CMD ["serve"]
