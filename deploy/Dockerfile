# One image for every service, for CPUs. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t shardmesh .
FROM python:3.11-bookworm AS build
RUN python -m venv /opt/shardmesh
ENV PATH=/opt/shardmesh/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# torch's default build brings several GB of CUDA libraries.
RUN pip install --no-cache-dir pip==26.3.1 \
 && pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
COPY . .
# The last step fails the build if the kernels did not compile, which the install would let pass.
RUN pip install --no-cache-dir --constraint constraints.txt --build-constraint constraints.txt '.[server]' \
 && python -P -c 'import shardmesh_worker._kernels'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/shardmesh /opt/shardmesh
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 shardmesh && install -d -o shardmesh /cache
ENV PATH=/opt/shardmesh/bin:$PATH XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface
USER 1000
ENTRYPOINT ["shardmesh"]
CMD ["--help"]
