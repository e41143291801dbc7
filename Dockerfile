# Headrace with its benchmark suites. perf/README.md has the commands, the CUDA build among them.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# pip reads both from the environment while the image is built: the certificate bundle of a
# private index, and a folder of wheels that holds PyTorch.
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG TORCH="torch<=2.14.1"
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# PyTorch is the largest dependency and changes least, so it has the first layer.
RUN useradd --create-home --uid 1000 headrace \
    && install -d -o headrace /results \
    && python3 -m venv /opt/venv \
    && if [ -n "$PIP_FIND_LINKS" ]; then pip install --no-index --no-deps "$TORCH"; \
       else pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"; fi

# The other dependencies come from pyproject.toml alone, so a change to the source keeps this layer.
COPY pyproject.toml perf/constraints.txt /opt/requirements/
RUN cd /opt/requirements \
    && python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [project['optional-dependencies'][name] for name in ('atari', 'compress', 'datasets', 'mujoco', 'onnx', 'perf')]; \
print(*(r for r in sum(extras, project['dependencies']) if not r.startswith('headrace')), sep='\n')" \
       >requirements.txt \
    && sed -i '/^torch==/d' constraints.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt

COPY . /opt/headrace
RUN pip install --no-deps /opt/headrace \
    && mkdir /opt/suites \
    && mv /opt/headrace/perf /opt/suites/ \
    && rm -r /opt/headrace

# `docker run --user` may name a user who has no home, so the caches go where anyone can write.
ENV PYTHONPATH=/opt/suites NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib
USER headrace
WORKDIR /results
CMD ["python", "-m", "perf", "--output", "/results"]
