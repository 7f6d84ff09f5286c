"""Run one tool from a source file to a target file, as its users call it: `peers.py TOOL SOURCE TARGET`.

Each function imports only its own tool, so that the process time includes no other tool's imports.
"""

# ruff: noqa: PTH110, PTH119, PTH123
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def run_onnxruntime(source, target):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = target, 4
    if os.path.exists(f"{source}.data"):
        data_filename = f"{os.path.basename(target)}.data"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_filename)
    ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def run_onnxsim(source, target):
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], target)


def run_onnxslim(source, target, check=False):
    import onnxslim

    onnxslim.slim(source, target, model_check=check)


def run_onnxscript(source, target):
    import onnx_ir
    import onnxscript.optimizer

    onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(source)), target)


def run_onnxoptimizer(source, target):
    import onnx
    import onnxoptimizer

    onnx.save(onnxoptimizer.optimize(onnx.load(source)), target)


def run_bnfold(source, target, verify=False):
    import bnfold

    bnfold.fold(source, target, verify=verify)


def run_bnfold_on_proto(source, target):
    import onnx

    run_bnfold(onnx.load(source), target)


def copy_and_sync(source, target):
    """The lower bound for any tool that imports onnx and syncs its output."""
    import onnx  # noqa: F401

    with open(source, "rb") as source_file, open(target, "wb", buffering=0) as target_file:
        while size := target_file.write(source_file.read(1 << 20)):
            os.posix_fadvise(target_file.fileno(), target_file.tell() - size, size, os.POSIX_FADV_DONTNEED)
        os.fsync(target_file.fileno())


PEERS = {
    "onnxruntime": run_onnxruntime,
    "onnxsim": run_onnxsim,
    "onnxslim": run_onnxslim,
    "onnxscript": run_onnxscript,
    "onnxoptimizer": run_onnxoptimizer,
}
TOOLS = PEERS | {"bnfold": run_bnfold, "bnfold-proto": run_bnfold_on_proto, "copy": copy_and_sync}

if __name__ == "__main__":
    TOOLS[sys.argv[1]](*sys.argv[2:])
