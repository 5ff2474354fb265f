"""Who runs a server: another program, the `serve` command, or the supervisor of several."""
