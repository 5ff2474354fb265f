"""python -m tests.fuzz.run TARGET SECONDS"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["epd_proxy", "pickletools", "zipfile"]):
    from tests.fuzz import targets

target = getattr(targets, sys.argv[1])
with tempfile.TemporaryDirectory() as corpus:
    for index, seed in enumerate(targets.SEEDS[target]):
        Path(corpus, str(index)).write_bytes(seed)
    flags = [f"-max_total_time={sys.argv[2]}", "-max_len=1024", "-timeout=20"]
    atheris.Setup(
        [sys.argv[0], corpus, *flags, f"-artifact_prefix={tempfile.gettempdir()}/"], target
    )
    atheris.Fuzz()
