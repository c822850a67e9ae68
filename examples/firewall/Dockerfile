# From the repository's root: docker build -f examples/firewall/Dockerfile -t firewall:1 .
ARG DEBIAN_IMAGE=debian:bookworm-slim

FROM ${DEBIAN_IMAGE} AS build
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends \
    nginx-light libnginx-mod-http-modsecurity modsecurity-crs
WORKDIR /image
RUN ldd /usr/sbin/nginx /usr/lib/nginx/modules/ngx_http_modsecurity_module.so | grep -o '/[^ :]*' | sort -u \
  | xargs cp --parents -t . \
 && cp -r --parents -t . /etc/modsecurity/crs /usr/share/modsecurity-crs/rules \
 && mkdir -m 1777 tmp
COPY examples/firewall/nginx.conf etc/nginx/

FROM scratch
COPY --from=build /image /
USER 65534:65534
ENTRYPOINT ["/usr/sbin/nginx", "-e", "stderr"]
