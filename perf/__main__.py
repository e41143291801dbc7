"""Sets what every process of a run inherits, before any library reads it."""

import atexit
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

if __name__ == "__main__":
    # A finalizer of TorchRL's starts a thread, and so hangs an interpreter that is shutting down.
    # Exit hooks run newest first, so this one ends the process after all the others.
    statuses: list[int] = []
    atexit.register(lambda: statuses and os._exit(statuses[0]))

    for pool in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{pool}_NUM_THREADS"] = "1"
    # Flashbax keeps the rows' types, and runs a call on the caller's thread, which is fastest.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", JAX_CPU_ENABLE_ASYNC_DISPATCH="0")
    # Ray's workers import the workloads by name.
    paths = [str(Path(__file__).resolve().parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.setdefault("RL_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")
    warnings.simplefilter("ignore", FutureWarning)
    # A fork server pays for the imports once, where spawning would pay in every worker.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["perf.collectors", "torchrl.collectors"])

    from perf.cli import main

    statuses.append(main())
    sys.stdout.flush()
