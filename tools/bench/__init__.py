"""The commands of tools/benchmark. Each has add_arguments(parser) and run(options)."""
