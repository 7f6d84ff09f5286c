"""Run models with onnxruntime, in a worker process."""
