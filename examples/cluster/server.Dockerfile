# The devel image, because vLLM compiles kernels when it starts.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Ubuntu withdraws a version when it has a newer one, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tandem
ENV PATH=/opt/tandem/bin:$PATH

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[server]" \
    && useradd --create-home --uid 10001 tandem

USER 10001
WORKDIR /home/tandem
ENTRYPOINT ["tandem"]
