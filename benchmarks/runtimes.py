"""Load a model with one input into each runtime, on one thread and in float32.

Each loader returns a function that runs the model on `sample` and returns its first output. OpenVINO's converter and
MNN's Python wrapper send telemetry, so neither is imported.
"""

import importlib.util
import os
import sys
import tempfile

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def load_onnxruntime(path, sample):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: sample}
    return lambda: session.run(None, feed)[0]


def load_openvino(path, sample):
    for converter in "openvino.tools", "openvino.tools.ovc":
        sys.modules[converter] = None
    from openvino import Core

    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda: request.infer([sample])[0]


def load_opencv(path, sample):
    import cv2

    cv2.setNumThreads(1)
    net, output_name = cv2.dnn.readNetFromONNX(path), _get_first_output_name(path)

    def run():
        net.setInput(sample)
        return net.forward(output_name)

    return run


def load_mnn(path, sample):
    import _mnncengine as native
    import _tools as converter

    with tempfile.NamedTemporaryFile(suffix=".mnn") as mnn_file:
        converter.mnnconvert(["mnnconvert", "--framework", "ONNX", "--modelFile", path, "--MNNModel", mnn_file.name])
        interpreter = native.Interpreter(mnn_file.name)
    session = interpreter.createSession({"numThread": 1, "precision": "high"})
    input_tensor = interpreter.getSessionInput(session)
    interpreter.resizeTensor(input_tensor, sample.shape)
    interpreter.resizeSession(session)
    output_tensor = interpreter.getSessionOutput(session, _get_first_output_name(path))

    def make_cpu_tensor(array):
        return native.Tensor(array.shape, native.Halide_Type_Float, array, native.Tensor_DimensionType_Caffe)

    input_buffer, output_buffer = (
        make_cpu_tensor(sample),
        make_cpu_tensor(np.zeros(output_tensor.getShape(), np.float32)),
    )

    def run():
        input_tensor.copyFrom(input_buffer)
        interpreter.runSession(session)
        output_tensor.copyToHostTensor(output_buffer)
        return np.array(output_buffer.getNumpyData())

    return run


def _get_first_output_name(path):
    return onnx.load(path, load_external_data=False).graph.output[0].name


_LOADERS = {
    "onnxruntime": ("onnxruntime", load_onnxruntime),
    "OpenVINO": ("openvino", load_openvino),
    "OpenCV": ("cv2", load_opencv),
    "MNN": ("_mnncengine", load_mnn),
}
INSTALLED_LOADERS = {name: load for name, (module, load) in _LOADERS.items() if importlib.util.find_spec(module)}
