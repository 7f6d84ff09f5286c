"""The command line. It parses arguments, runs the pipeline and prints its reports."""
