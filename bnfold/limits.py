"""Resource limits on a model. Each is far above real use; docs/files.md lists them."""

MAX_NESTING_DEPTH = 30  # of subgraphs or of functions; protobuf's recursion limit is just above it
MAX_MESSAGE_DEPTH = 3 * MAX_NESTING_DEPTH + 4  # each level of nesting is a graph, a node and an attribute message
NESTING_ERROR_MESSAGE = f"nests subgraphs deeper than the limit of {MAX_NESTING_DEPTH}"
MAX_INLINED_NODES = 100_000  # in the bodies of all function calls, including nested calls
MAX_INLINED_BYTES = 2**27  # of those nodes, excluding the weights that stay on disk
MAX_CONSTANT_ELEMENTS = 2**27  # VGG's first dense layer has 0.77 of this
MAX_CHANNELS = 2**22  # elements of one scale or shift
MAX_TABLE_ELEMENTS = 2**24  # of an embedding table that absorbs a fold; the check holds several copies in memory
MAX_INPUT_ELEMENTS = 2**28  # of the generated inputs
