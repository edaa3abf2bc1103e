# ruminate for CUDA. One image serves every card since Ampere. docs/devices.md has the commands.
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates rustup && rustup default stable
WORKDIR /src
COPY . .
RUN cargo build --release --locked --features cuda

# Of CUDA it needs only the driver, which the container runtime brings.
FROM nvidia/cuda:12.8.1-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/ruminate /usr/local/bin/
# A published port reaches the container from outside its loopback.
ENV RUMINATE_HOST=0.0.0.0 HF_HOME=/models
EXPOSE 8080
ENTRYPOINT ["ruminate"]
CMD ["serve"]
