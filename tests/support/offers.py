"""Packages and machines as plain values, for tests of the rules."""

import hashlib

from doctor.flow.machine import Machine
from feed.backends.registry import described
from feed.catalog.packages import File, Needs, Offer, Package
from feed.hardware import lookup
from feed.hardware.spellings import parse_gpu
from feed.hardware.target import Target


def offer(archs="", version="1", *, engine="llama.cpp", build="x", isa=None, trust="signed", package=None, **needs):
    """`archs` is separated by spaces, and sets the backend unless that is given."""
    codes = tuple(archs.split())
    needs = {
        "platform": "linux-x86_64",
        "backend": "hip" if "gfx" in archs else "cuda" if archs else "cpu",
        "ptx_isa": {code: isa for code in codes if isa and code.startswith("compute_")},
        **needs,
    }
    digest = hashlib.sha256(repr((archs, version, engine, build, needs)).encode()).hexdigest()
    files = (File(name="engine.tar.gz", size=1, sha256=digest, path="engine.tar.gz"),)
    listed = Package(
        engine=engine, version=version, build=build, needs=Needs(archs=codes, **needs), files=files, **(package or {})
    )
    return Offer(package=listed, feed="test", trust=trust)


def machine(*gpus, driver=None, cuda=None, platform="linux-x86_64", **more):
    cuda = cuda or lookup.cuda_for_driver(driver or "")
    return described(Target(platform=platform, gpus=tuple(map(parse_gpu, gpus)), driver=driver, cuda=cuda, **more))


def computer(*gpus, gigabytes=32, **more):
    target = machine(*gpus, driver="580" if gpus else None, ram=gigabytes * 2**30, **more)
    return Machine(env={}, target=target, has_gpu=bool(gpus), faults=())
