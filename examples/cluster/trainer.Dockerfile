FROM python:3.11-slim-bookworm

# Or cuda.
ARG EXTRA=tpu
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRA}]" \
    && useradd --create-home --uid 10001 tandem

USER 10001
WORKDIR /home/tandem
ENTRYPOINT ["tandem"]
