"""Read and write models whose weights stay on disk. This package handles protobuf messages and bytes, not the IR."""
