# From the repository's root:
#   docker build -f deploy/Dockerfile -t localhost/keystile:dev .
# With --target prebuilt it takes the binary from dist/keystile and compiles nothing.

# The binary runs on BASE_IMAGE's C library, so BUILD_IMAGE must not be a newer Debian.
ARG BUILD_IMAGE=rust:1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

# The few files that the image needs: nft for `keystile firewall`, busybox for health checks and
# for copying the CA bundle, the system's roots, and the libraries of those and of keystile.
FROM ${BASE_IMAGE} AS system
ARG FILES="/usr/sbin/nft /bin/busybox /etc/protocols /etc/ssl/certs/ca-certificates.crt"
RUN ls $FILES || { apt-get update && \
    apt-get install -y --no-install-recommends busybox ca-certificates netbase nftables; }
RUN set -e; \
    libraries=$(ldd /usr/sbin/nft /bin/busybox /lib/*-linux-gnu/libgcc_s.so.1 \
        /lib/*-linux-gnu/libm.so.6 | grep -o '/[^ :]*'); \
    for file in $FILES $libraries; do install -D -T "$file" "/out$file"; done; \
    chmod 644 /out/etc/protocols /out/etc/ssl/certs/ca-certificates.crt; \
    printf 'root:x:0:0::/:\nkeystile:x:31280:31280::/var/lib/keystile:\n' >/out/etc/passwd; \
    printf 'root:x:0:\nkeystile:x:31280:\n' >/out/etc/group; \
    install -d -m 700 /owned/keystile; \
    install -d -m 755 /owned/keystile-trust

FROM scratch AS runtime
COPY --from=system /out/ /
COPY --from=system --chown=31280:31280 /owned/ /var/lib/
ENV PATH=/usr/local/bin:/usr/sbin:/bin \
    KEYSTILE_POLICY=/etc/keystile/keystile.yaml \
    KEYSTILE_STATE_DIR=/var/lib/keystile \
    KEYSTILE_AUDIT_LOG=-
# A uid that no usual image has, since the firewall lets it out.
USER 31280:31280
EXPOSE 3128 9901
ENTRYPOINT ["keystile"]
CMD ["serve"]

FROM runtime AS prebuilt
COPY dist/keystile /usr/local/bin/keystile

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY deploy/apparmor deploy/apparmor
COPY docs/keystile.schema.json docs/
RUN cargo build --release --locked

FROM runtime
COPY --from=build /source/target/release/keystile /usr/local/bin/keystile
