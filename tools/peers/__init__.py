"""The peers that tools/peer_bench.py times: a module for each operator."""
