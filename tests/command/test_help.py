import argparse
import importlib
import re

import pytest

from epd_proxy.cli import _COMMANDS, main


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_flag_says_what_it_takes_and_its_default(command, capsys):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"epd_proxy.{_COMMANDS[command][0]}").add_arguments(parser)
    unexplained = [
        action.option_strings or action.dest
        for action in parser._actions
        # Some words, and for a flag with a value, its default or "required" in brackets.
        if not re.match(
            r"[^(]{5,}" + (r".*\(.+\)" if action.option_strings and action.nargs != 0 else ""),
            action.help or "",
        )
    ]
    assert unexplained == []
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--media-urls URLS" not in capsys.readouterr().out
