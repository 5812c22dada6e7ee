# From the repository's root: docker build --file deploy/Dockerfile --tag memtrace .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
COPY --from=build /source/target/release/memtrace /usr/local/bin/memtrace
ENTRYPOINT ["memtrace"]
CMD ["monitor"]
