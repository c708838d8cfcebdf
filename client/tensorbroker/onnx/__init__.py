"""ONNX models. Loading a file needs the onnx package, and calling a model does not."""

from tensorbroker._models.graph import Port
from tensorbroker._models.model import Model
from tensorbroker.onnx._loading import load
from tensorbroker.onnx._patching import patch_onnxruntime
from tensorbroker.onnx._session import InferenceSession

__all__ = ["InferenceSession", "Model", "Port", "load", "patch_onnxruntime"]
