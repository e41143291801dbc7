"""Running the policy through ONNX Runtime.

One actor traces a call of the policy, and exports that. Every actor then runs the result, with no
need of PyTorch. Weights and random numbers are inputs of the graph, so it never goes stale.
"""

import importlib.util
import os

from headrace.storage.errors import MissingExtraError, OptionError


def require() -> None:
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(f"compile='onnx' needs {package}: pip install 'headrace[onnx]'")


def without_telemetry() -> None:
    """ONNX Runtime reports to Microsoft, unless it finds this when it is first imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def refusal(reason: str) -> OptionError:
    return OptionError(
        f"compile='onnx' can't export the policy, as {reason} Without compile='onnx', PyTorch "
        "runs the policy as it is."
    )
