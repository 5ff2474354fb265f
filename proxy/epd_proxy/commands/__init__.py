"""The subcommands of `epd-proxy`, each with `add_arguments` and `run`."""
