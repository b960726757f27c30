# Build from the repository's root: docker build -f docker/Dockerfile -t larder .

FROM docker.io/library/rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
# Naming the target keeps the static flag away from build scripts and macros, which must link dynamically.
RUN RUSTFLAGS="-C target-feature=+crt-static -C strip=symbols" \
    cargo install --locked --path . --target "$(rustc --print host-tuple)" --root /image --no-track \
    && mkdir /image/data

FROM scratch
COPY --from=build /image/bin/larder /bin/larder
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A volume that is mounted here takes over this owner.
COPY --from=build --chown=65532:65532 /image/data /data
USER 65532:65532
WORKDIR /data
ENV PATH=/bin LARDER_DEFAULT_BIND="* -::*"
EXPOSE 6379
HEALTHCHECK --interval=5s --timeout=3s --start-period=60s CMD ["larder", "ping"]
ENTRYPOINT ["larder"]
