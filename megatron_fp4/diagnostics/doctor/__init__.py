"""The `doctor` command, which reports whether a config and a machine are ready for NVFP4."""
