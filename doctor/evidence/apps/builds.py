"""What a build of llama.cpp, or of an app that is made from it, holds: GPU back ends, and CPU code."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from doctor.evidence.app import Backend, Build
from doctor.evidence.apps.linking import Followed, View, folder_holding, follow
from doctor.evidence.search_path import name_of
from feed.base.failures import BadInput
from feed.binaries import elf, ggml, names, pe
from feed.binaries.read import opened

_PLUG_IN = re.compile(
    r"(?:(?:lib)?ggml-|koboldcpp_)(cuda|cublas|hip|hipblas|rocm|vulkan|metal|sycl|opencl|musa|cann)"
    r"(?:[_.-][\w.-]*)?\.(?:so|dll|dylib)[\d.]*"
)
_SAME_AS = {"cublas": "cuda", "hipblas": "hip", "rocm": "hip"}
_LINKED = {
    "cuda": r"libcuda\.so|cudart|cublas|nvcuda\.dll",
    "hip": r"amdhip64",
    "vulkan": r"libvulkan\.so|vulkan-1\.dll",
    "metal": r"Metal\.framework",
    "sycl": r"libsycl\.|sycl\d\.dll",
}
# The most particular first: where ggml is built as several libraries, only one of them has the CPU's kernels.
_CPU_CODE = (r"(?:lib)?ggml-cpu.*", r"koboldcpp_.*", r"(?:lib)?ggml\..*", r"(?:lib)?llama\..*")
_OLLAMA_LIBRARIES = ("lib/ollama", "../lib/ollama", "../lib64/ollama", "build/lib/ollama")


def backend_named(path: str) -> str | None:
    match = _PLUG_IN.fullmatch(name_of(path).lower())
    return _SAME_AS.get(match[1], match[1]) if match else None


def is_engine_file(path: str) -> bool:
    name = name_of(path).lower()
    return (names.is_engine(name) or name.startswith("koboldcpp")) and not name.endswith((".gguf", ".log"))


def running_build(engine: str, program: str, view: View) -> Build:
    """From what the processes have mapped, and the back ends beside those files that they have not."""
    own = sorted(filter(is_engine_file, view.loaded))
    in_use = [Backend(name=name, path=path, loaded=True) for path in own if (name := backend_named(path))]
    if not in_use:
        # In Python another package may have brought the GPU's libraries, so there only the engine's own links count.
        linked = _needed(own, view) if engine in ("llama-cpp-python", "lm-studio") else map(name_of, view.loaded)
        in_use = [Backend(name=name, path=program, loaded=True) for name in _backends_among(linked)]
    loaded = {backend.name for backend in in_use}
    spare = [path for path in plug_ins(engine, program, own, view) if backend_named(path) not in loaded]
    # What did not load is looked into only where that may be the answer.
    unused = [Backend(name=backend_named(path) or "", path=path, loaded=False) for path in spare]
    if not in_use:
        unused = [_with_obstacles(backend, engine, view) for backend in unused]
    code = next((path for pattern in _CPU_CODE for path in own if re.fullmatch(pattern, name_of(path))), program)
    return Build(backends=(*in_use, *unused), cpu_features=cpu_features([code], view), cpu_code=code)


def build_on_disk(engine: str, program: str, view: View, *, deep: bool) -> Build:
    """From a program or library, what it links, and the back ends that it would open. `deep` reads the GPU code too."""
    followed = follow(program, view, (os.path.dirname(program),) if engine == "llama-cpp-python" else ())
    if not followed.binaries:
        return Build()
    own = [path for path in followed.binaries if path == program or is_engine_file(path)]
    view = view._replace(loaded=frozenset(own))
    files = plug_ins(engine, program, own, view)
    if engine == "ollama" and not files and not is_modular_ollama(program, view):
        return Build()
    backends = [_with_obstacles(Backend(name=backend_named(path) or "", path=path), engine, view) for path in files]
    if not backends:
        backends = [Backend(name=name, path=path) for path in own for name in _built_in(path, view, deep)]
    if not deep:
        return Build(backends=tuple(backends))
    variants = [path for folder in _folders(engine, program, own) for path in view.matches(folder, "*ggml-cpu*")]
    archs = [arch for path in own if (binary := view.binary(path, deep=True)) for arch in binary.model_archs or ()]
    return Build(
        backends=tuple(with_gpu_code(backend, view) for backend in backends),
        cpu_features=cpu_features(variants or own, view),
        cpu_code=(variants or own)[0],
        # ollama runs further architectures in Go.
        model_archs=tuple(archs) if archs and engine != "ollama" else None,
        missing=(*followed.missing, *filter(None, [followed.damaged])),
        glibc=_glibc_lacking(followed, view),
    )


def plug_ins(engine: str, program: str, own: Sequence[str], view: View) -> list[str]:
    """The files of GPU back ends where this engine looks for them, one name for each."""
    files: dict[tuple[str, str], str] = {}
    for folder in _folders(engine, program, own):
        for path in view.matches(folder, "*/*ggml-*" if engine == "ollama" else "koboldcpp_*"):
            files.setdefault((os.path.dirname(path), backend_named(path) or ""), path)
        for path in view.matches(folder, "*ggml-*") + view.matches(folder, "ggml/backends*/*ggml-*"):
            files.setdefault((folder, backend_named(path) or ""), path)
    return [path for (_, backend), path in files.items() if backend]


def with_gpu_code(backend: Backend, view: View) -> Backend:
    """With the cards that its code serves."""
    from feed.binaries.measure import measure

    if backend.name not in ("cuda", "hip") or backend.damaged or view.root:
        return backend
    try:
        needs = measure(Path(backend.path)).needs
    except BadInput:
        return backend
    return replace(backend, archs=needs.archs, ptx_isa=needs.ptx_isa, min_cuda=needs.min_cuda or backend.min_cuda)


def cpu_features(paths: Iterable[str], view: View) -> tuple[str, ...] | None:
    """All that any of these files uses, since ggml picks the best variant. None where none of them tells."""
    told = [features for path in paths if (features := _features_in(view.root + path)) is not None]
    return tuple(sorted(frozenset().union(*told))) if told else None


def _features_in(path: str) -> frozenset[str] | None:
    if not os.path.isfile(path):
        return None
    try:
        with opened(Path(path), path) as region:
            if region.peek(0, 4) == elf.MAGIC:
                functions = elf.Elf(region).functions(ggml.FEATURE_PREFIX)
            else:
                functions = pe.Pe(region).functions(ggml.FEATURE_PREFIX) if pe.is_pe(region) else {}
            return ggml.cpu_code(functions)
    except BadInput:
        return None


def _folders(engine: str, program: str, own: Sequence[str]) -> list[str]:
    home = os.path.dirname(program)
    if engine == "ollama":
        return [os.path.normpath(os.path.join(home, folder)) for folder in _OLLAMA_LIBRARIES]
    folders = [os.path.dirname(path) for path in own]
    return list(dict.fromkeys([home, *folders] if engine == "llama.cpp" else folders))


def is_modular_ollama(program: str, view: View) -> bool:
    """Before 0.5.8 its GPU code lay in runners, or inside the program. On a Mac it is built in."""
    folders = _folders("ollama", program, ())
    if any(view.matches(folder, "runners") for folder in folders):
        return False
    binary = view.binary(program)
    return binary is not None and binary.format != "Mach-O" and os.path.getsize(view.root + program) < 150_000_000


def _needed(paths: Iterable[str], view: View) -> list[str]:
    return [name for path in paths if (binary := view.binary(path)) for name in binary.links.needed]


def _backends_among(libraries: Iterable[str]) -> list[str]:
    listed = "\n".join(libraries)
    return [name for name, pattern in _LINKED.items() if re.search(pattern, listed)]


def _built_in(path: str, view: View, deep: bool) -> list[str]:
    binary = view.binary(path, deep=deep)
    if binary is None:
        return []
    return list(dict.fromkeys([*_backends_among(binary.links.needed), *(module.backend for module in binary.modules)]))


def _with_obstacles(backend: Backend, engine: str, view: View) -> Backend:
    """With what would keep the loader from opening it."""
    folder = os.path.dirname(backend.path)
    # All but llama.cpp put their own libraries on the search path as they start.
    beside = () if engine == "llama.cpp" else (folder, os.path.dirname(folder))
    followed = follow(backend.path, view, beside)
    missing = tuple(name for name in followed.missing if not names.is_engine(name))
    return replace(
        backend,
        missing=missing,
        found_in=folder_holding(missing, folder, view) if missing else None,
        damaged=followed.damaged,
        glibc=_glibc_lacking(followed, view),
    )


def _glibc_lacking(followed: Followed, view: View) -> str | None:
    """The newest version of glibc that is asked for, if the app's own does not offer it."""
    from feed.binaries.linkage import newest_version

    libcs = [path for path in view.loaded if re.fullmatch(r"libc(\.so\.6|-[\d.]+\.so)", name_of(path))]
    libc = next(filter(None, map(view.binary, libcs or view.matches("/lib", "*64-linux-gnu/libc.so.6"))), None)
    wants = {version for binary in followed.binaries.values() for version in binary.links.wants}
    return newest_version(wants - libc.links.offers, "GLIBC") if libc else None
