"""The peers that tools/benchmark compare times: a module for each operator."""
