"""The kinds of made-up traffic that the benchmarks and the simulation share."""

from epd_proxy.loadgen.mix import Mix

_PHOTOS = ((320, 480), (640, 640), (640, 640), (1088, 1600))
_SCANS = (*[(800, 1280)] * 2, *[(1280, 1760)] * 3, (2400, 2560))

MIXES = {
    "documents": Mix(system=300, pictures=(1, 6), sizes=((800, 896),), documents=160),
    "agents": Mix(
        system=1500, systems=3, pictures=(1, 1), sizes=((704, 800), (800, 1280)), turns=(3, 7)
    ),
    "photos": Mix((30, 1500), (20, 300), pictures=(1, 2), sizes=_PHOTOS),
    "scans": Mix(system=150, pictures=(1, 3), sizes=_SCANS),
    "chat": Mix((50, 5000), (10, 200), system=100, turns=(1, 4), pause=2),
    "essays": Mix((50, 1000), (100, 600), system=500, systems=8),
}
