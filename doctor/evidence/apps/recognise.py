"""Which engine a process is, by its command line and then by the libraries that it has mapped."""

import re

from doctor.evidence.apps.processes import Observed
from doctor.evidence.search_path import name_of
from feed.catalog.engines import engine_of

PYTHON = re.compile(r"(?:python|pypy)w?[\d.]*t?(?:\.exe)?", re.I)
PYTHON_PACKAGES = {"vllm": "vllm", "llama-cpp-python": "llama_cpp", "pytorch": "torch"}
"""Each engine's folder in site-packages. One that builds on another comes before it."""

_LOADER = re.compile(r"ld-(?:linux|musl)[\w.-]*")
_LLAMA_CPP = re.compile(r"(?:ik_)?llama-(?:server|cli|completion|run|mtmd-cli|embedding|perplexity)\b.*|.*llamafile.*")
_LM_STUDIO = re.compile(r"lm[- _]?studio|llmster", re.I)
_OLLAMA_WORK = ("serve", "start", "runner")
_MAY_HOST_ONE = re.compile(r"python|pypy|vllm|kobold|llama|ds4|strata|ld-linux|ld-musl|uvicorn|jupyter|sglang|ray::")
_LLAMA_LIBRARY = re.compile(r"(?:lib)?(?:llama|ggml)[\w.-]*\.(?:so[\d.]*|dll|dylib)")
_TORCH_LIBRARY = re.compile(r"(?:lib)?torch_cpu\.(?:so|dll|dylib)")


def may_be_engine(arguments: tuple[str, ...]) -> bool:
    """A quick sieve, since reading what every process has mapped would be slow."""
    named = _MAY_HOST_ONE.search(name_of(arguments[0]).lower()) or _LM_STUDIO.search(arguments[0])
    return bool(named) or any(word.lower().endswith(".gguf") for word in arguments[1:])


def command_of(seen: Observed) -> tuple[str, ...]:
    """Its command line, without the dynamic loader that it may have been started through."""
    words = seen.arguments
    if _LOADER.fullmatch(name_of(words[0])):
        words = words[1:]
        while len(words) > 2 and words[0].startswith("--"):
            words = words[1:] if words[0] == "--inhibit-cache" else words[2:]
    return words or seen.arguments


def program_of(seen: Observed) -> str:
    """The engine's own file, which under a loader is not what the system calls the program."""
    name = name_of(command_of(seen)[0])
    if seen.program and not _LOADER.fullmatch(name_of(seen.program)):
        return seen.program
    return next((path for path in seen.mapped or () if name_of(path) == name), command_of(seen)[0])


def engine_by_name(program: str) -> str | None:
    name = name_of(program).lower()
    if name.startswith("koboldcpp"):
        return "koboldcpp"
    if _LLAMA_CPP.fullmatch(name):
        return "llama.cpp"
    known = engine_of(name)
    return known.name if known else None


def engine_in(seen: Observed) -> str | None:
    """None for a process that runs no model, such as a client."""
    words, mapped = command_of(seen), [path.replace("\\", "/") for path in seen.mapped or ()]
    libraries = [path for path in mapped if _LLAMA_LIBRARY.fullmatch(name_of(path))]
    named = engine_by_name(words[0]) or engine_by_name(seen.program)
    if named == "ollama":
        return named if words[1:2] and words[1] in _OLLAMA_WORK else None
    if any(name_of(path).startswith("koboldcpp_") for path in mapped):
        return "koboldcpp"
    if any("/extensions/backends/" in path for path in libraries):
        return "lm-studio"
    if named:
        return named
    if any("/llama_cpp" in path or _is_of_its_environment(path, seen.program) for path in libraries):
        return "llama-cpp-python"
    if words[0].startswith("VLLM::") or "vllm" in map(name_of, words[:2]) or _has_compiled_part(mapped, "vllm"):
        return "vllm" if seen.mapped is None or _has_torch(mapped) else None
    if _has_torch(mapped):
        return "pytorch"
    # A fork under any name, or a program that embeds llama.cpp.
    has_model = any(word.lower().endswith(".gguf") for word in (*words, *mapped))
    return "llama.cpp" if libraries and has_model else None


def _is_of_its_environment(library: str, program: str) -> bool:
    """conda-forge's llama-cpp-python loads the llama.cpp that is installed beside its Python."""
    prefix = re.sub(r"(?:/bin)?/[^/]+$", "", program.replace("\\", "/"))
    own = (f"{prefix}/lib/libllama.", f"{prefix}/Library/bin/llama.")
    return bool(PYTHON.fullmatch(name_of(program))) and library.startswith(own)


def _has_torch(mapped: list[str]) -> bool:
    return any(_TORCH_LIBRARY.fullmatch(name_of(path)) for path in mapped)


def _has_compiled_part(mapped: list[str], package: str) -> bool:
    return any(f"-packages/{package}/" in path for path in mapped)
