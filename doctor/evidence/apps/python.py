"""The engines of a Python environment, from its files. Importing a package would run it, and takes seconds."""

import os
import re
import sys

from doctor.evidence.app import Backend, Build
from doctor.evidence.apps.linking import View
from doctor.evidence.apps.recognise import PYTHON_PACKAGES
from doctor.evidence.search_path import name_of
from doctor.evidence.system.reading import fields, text

_SITES = ("lib*/python*/site-packages", "lib/python3*/dist-packages", "local/lib/python3*/dist-packages")
_SITE_IN_PATH = re.compile(r"(.*[/\\](?:site|dist)-packages)[/\\]")
_ASSIGNMENT = re.compile(r"""^(\w+)(?: *:[^=\n]+)? *= *['"]([\w.+-]+)['"]""", re.M)


def sites_of(prefix: str, view: View) -> list[str]:
    """The folders of packages that the environment at `prefix` imports from, in order."""
    sites = [site for pattern in (*_SITES, "Lib/site-packages") for site in view.matches(prefix, pattern)]
    settings = fields(text(os.path.join(prefix, "pyvenv.cfg")), "=")
    if settings and settings.get("include-system-site-packages", "").lower() != "true":
        return sites
    base = os.path.dirname(settings.get("home", "").rstrip("/"))
    shared = [site for pattern in _SITES for site in view.matches(base, pattern)] if base else []
    versions = {name_of(os.path.dirname(site)) for site in sites}
    users = [os.path.expanduser(f"~/.local/lib/{version}/site-packages") for version in sorted(versions)]
    return [*sites, *users, *shared] if settings else [*users, *sites]


def site_holding(engine: str, paths: frozenset[str]) -> str | None:
    """Where a running process got the engine's package from. It may have mapped only what that package imports."""
    for package in (PYTHON_PACKAGES[engine], "torch", "numpy"):
        for path in sorted(paths):
            if (site := _SITE_IN_PATH.match(path)) and re.match(rf"{package}[/\\]", path[site.end() :]):
                return site[1]
    return None


def interpreter_of(site: str, view: View) -> str | None:
    """The environment's own Python, which for a venv is a link that a running process no longer shows."""
    for depth, program in ((3, "bin/python"), (3, "bin/python3"), (2, "Scripts/python.exe"), (2, "python.exe")):
        path = os.path.normpath(os.path.join(site, *[".."] * depth, program))
        if os.path.lexists(view.root + path):
            return path
    return None


def version_of(engine: str, site: str, view: View) -> str | None:
    if engine == "pytorch":
        return _torch_facts(site, view).get("__version__")
    records = view.matches(site, f"{engine.replace('-', '_')}-*.dist-info")
    return name_of(records[-1]).removesuffix(".dist-info").partition("-")[2] if records else None


def torch_build(site: str, view: View) -> Build:
    """PyTorch's version.py names the GPU toolkit that it was built with, if any."""
    facts = _torch_facts(site, view)
    if not facts:
        return Build()
    library = os.path.join(site, "torch", "lib")
    backends = []
    if cuda := re.match(r"(\d{1,2})\.", facts.get("cuda", "")):
        path = next(iter(view.matches(library, "*torch_cuda.*")), library)
        backends.append(Backend(name="cuda", path=path, min_cuda=(int(cuda[1]), 0)))
    elif "hip" in facts:
        backends.append(Backend(name="hip", path=library))
    elif "xpu" in facts:
        backends.append(Backend(name="sycl", path=library))
    elif sys.platform == "darwin":
        backends.append(Backend(name="metal", path=library))
    return Build(backends=tuple(backends))


def llama_library(site: str, view: View) -> str | None:
    """A wheel brings its own. conda-forge's package uses that of the environment, on Windows in `Library`."""
    folders = ("llama_cpp/lib", "llama_cpp", "../..", "../../Library/bin")
    found = [path for folder in folders for path in view.matches(os.path.normpath(f"{site}/{folder}"), "*llama.*")]
    return next((path for path in found if re.search(r"\.(so|dll|dylib)$", path)), None)


def _torch_facts(site: str, view: View) -> dict[str, str]:
    path = view.root + os.path.join(site, "torch", "version.py")
    return dict(_ASSIGNMENT.findall(text(path, 1 << 14))) if os.path.isfile(path) else {}
