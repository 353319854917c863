"""Lines that look like failures and are not, by their words or by what follows them."""

from functools import cache

from msgspec import Struct

from doctor.evidence.log.patterns import says
from doctor.evidence.log.prose import voice
from doctor.evidence.log.scan import Hit, Log
from doctor.evidence.log.tables import any_of, tables

# A program that tries several libraries or GPUs logs each miss.
_PROBING = (
    r"Unable to load (?:cudart|CUDA management)|(?:cuInit|nvmlInit\w*|cudaSetDevice) (?:err|failed:)|library.*load err"
    r"|load_backend|backend_load|Could not load dynamic library|amdgpu"
    r"|not in compiled architectures|CUDA GPU is too old|NVIDIA driver too old|no compatible GPUs"
    r"|no GPUs? detected|failed to initialize (?:CUDA|ROCm)|discovery|/dev/kfd|nvidia-smi.*not found|survey"
    r"|inference compute|filtering device|too little memory|insufficient VRAM|level=(?:DEBUG|TRACE)"
    r"|no suitable rocm|ggml_opencl:\x20|GPU management library"
)
# Most often a processor's own graphics, passed over before or after the card is found.
_PASSED_OVER = r"amdgpu is not supported|unsupported Radeon iGPU|dropping integrated|no rocblas support"
_A_CARD = r"dropping integrated.*(?:GeForce|RTX \w?\d\d\d|Radeon RX \d\d\d\d)"
_WARNED = r"\bwarn|\x20W\x20|\bINFO\b"
GPU_DEVICE = r"(?:CUDA|ROCm|HIP|Vulkan|SYCL|MTL|OpenCL)\d+\w*|CUDA_Split|Metal\w*"
GPU_LISTED = rf"<BOL>(?:{GPU_DEVICE}): .*MiB"  # a row of llama.cpp's `--list-devices`
# "offloaded 33/33 layers" is no proof: some builds print it after CUDA failed to start.
GPU_BUFFER = (
    rf"\b(?:{GPU_DEVICE}) (?:model |KV |compute )?buffer size|(?:buffer|backend)=(?:CUDA|ROCm|Vulkan|Metal)"
    r"|device=(?:CUDA|ROCm|Vulkan|Metal)\d* size="
)
_WORKS = (
    rf"{GPU_BUFFER}|inference compute.*library=(?:cuda|rocm|metal|vulkan)|(?:CUDA available|is_available\(\))\W+True"
    r"|(?:Nvidia|Radeon) GPU detected|detected GPUs|msg=\Wusing Intel GPU|Application startup complete"
)
_RETRY = r"retrying without pipeline parallelism|applying backoff|retrying with projector CPU|retrying with tiled"
# Verbose logs hold what users ask and models answer.
_CHAT = r"\x22(?:content|prompt|reasoning_content)\\?\x22: \\?\x22|\bprompt(?:=|:\x20)['\x22]|next token: \d|- kv \d+:"
_IN_TEMPLATE = r"raise_exception\(['\x22][^'\x22]*$"
_IN_SOURCE_CODE = r"\b(?:print(?:f|ln!?)?|console\.\w+)\((?:f?\x22[^\x22]*|f?'[^']*)$"
_STOPPING = r"stopping llama server|msg=\Wstopping runner"
# A line of source code, as IPython shows it in a traceback.
LISTING = r"^(?:-+>\x20|\x20{3,6})\d{1,5}\x20"
# Cosmopolitan's crash report has the last errno, whatever set it, on the line above its banner.
_UNCAUGHT, _COSMOPOLITAN = r"Uncaught SIG", r"Cosmopolitan\x20[\d.]+\x20MODE="
_INTERRUPTED = r"<BOL>(?:KeyboardInterrupt|asyncio\.exceptions\.CancelledError<EOL>)"
# vLLM raises this on SIGTERM, until it serves.
_TERMINATED = r"KeyboardInterrupt: terminated"
_NEEDS_A_MAIN_MODEL, _NO_CONTEXT = r"requires ctx_other", r"failed to create context with model"
_TOLD_TO_STOP = r"trigger received signal=SIG(?:TERM|INT)"
_SHUTTING_DOWN = rf"{_TOLD_TO_STOP}|Shutting down FastAPI"
_CLOSED_SOCKET = r"ZMQError\W+Operation not supported|Task exception was never retrieved"
# After these, vLLM and SGLang send SIGKILL to all of their own processes.
_KILLS_ITSELF = r"fatal signal from worker processes|EngineCore hit an exception|Received sigquit from a child process"
_SHELLS_KILLED = r"(?-i:\bKilled)(?:<EOL>|\x20\x20|\x20(?:vllm|python|sglang))"
_LISTENING = (
    r"server is listening on|(?:llama_server|\bsrv \w+): listening on|Application startup complete"
    r"|Please connect to custom endpoint"
)
_REPLIED = (
    r"\[GIN\].*\| 200 \|.*POST \W/(?:api/(?:chat|generate|embed)|v1/)|POST /\S*(?:completions?|embeddings)\b.*\b200\b"
    r"|Processed prompts: 100%|\] Generated prediction:|CtxLimit: \d+/\d+, Amt: [1-9]"
)
_SLOT_ANSWERED = r"slot print_timing: id \d+ \| task \d+ \| eval time"
SERVING = rf"{_LISTENING}|eval time =|(?:runner|llama-server) started in"
ANSWERED = rf"{_REPLIED}|eval time ="
# Only a program that still runs prints these. A timing may be pasted from another run.
ALIVE = rf"{_LISTENING}|{_REPLIED}|{_SLOT_ANSWERED}|Listening on \S+ \(version|for open-end generation"
TIMED = r"eval time =|tokens per second|\dT/s|\bt/s\b|\d\x20tok/sec\b|eval rate:|prompt throughput: \d{1,3}\.\d tokens"
FINISHED = rf"{SERVING}|Final estimate|Processed prompts: 100%|Model successfully exported|quantize time ="
_PROGRESS = (SERVING, ANSWERED, ALIVE, TIMED, FINISHED)
_NOT_FOR_LACK = r"of pinned memory:\x20(?:[^o]|o[^u])"
_OPENING = 3  # characters; a match may take in the bracket and the quote before its first word
_LAST_WORDS = 6  # lines
_SHUTDOWN = 40  # lines
_LISTED_AFTER = 4  # lines
_SAME_START = 150  # lines; success within so many belongs to the same run


class Harmless(Struct, frozen=True):
    line: int
    text: str
    why: str


@cache
def _always() -> dict[str, str]:
    return {any_of(each.messages): each.why for each in tables().harmless}


def patterns() -> tuple[str, ...]:
    endings: tuple[str, ...] = (_STOPPING, _INTERRUPTED, _TOLD_TO_STOP, _UNCAUGHT, _COSMOPOLITAN, _NO_CONTEXT)
    endings += (_SHUTTING_DOWN, _CLOSED_SOCKET, _KILLS_ITSELF)
    return (*_always(), GPU_BUFFER, _WORKS, _RETRY, _CHAT, *endings, *_PROGRESS)


def is_excused(hit: Hit, log: Log, *, optional: bool = False) -> bool:
    """Whether this line is no failure. `optional` is for what a program may only warn of, and do without."""
    line = hit.line
    if says(_TERMINATED, hit.text) or _ends_the_load(hit, log):
        return False
    # One paragraph of a person's can tell of a harmless line and of a real error.
    for pattern in () if voice(hit) == "retold" else log.found(_always()):
        if says(pattern, hit.text) or any(line in other.lines for other in log.between(pattern, line - 16, line)):
            return True
    # Only the end of a long line is kept before a match, so the start of a prompt may be out of sight.
    if (len(hit.before) > 100 and log.between(_CHAT, line, line)) or (log[_CHAT] and says(_CHAT, hit.before)):
        return True
    if says(rf"{LISTING}.*\braise\b", hit.text) and not _is_cut_off(hit, log):
        return True
    if "raise_exception(" in hit.text and says(_IN_TEMPLATE, hit.before + hit.words):
        return True
    if "(" in hit.text and says(_IN_SOURCE_CODE, hit.before + hit.words[:_OPENING]):
        return True
    if log.between(_COSMOPOLITAN, line + 1, line + 1) and log.between(_UNCAUGHT, line - 3, line - 1):
        return True
    if log.between(_RETRY, line, line + 6) and says("alloc|memory", hit.text):
        return True
    if log.between(_STOPPING, line - 4, line - 1) and says("killed|terminated|exit", hit.text):
        return True
    if _comes_of_a_shutdown(hit, log):
        return True
    if log.between(_INTERRUPTED, line, line + _SAME_START) and says(f"Traceback|{LISTING}|{_INTERRUPTED}", hit.text):
        return True
    if says(_PASSED_OVER, hit.context):
        return bool(log.between(_WORKS, line - _SAME_START, line + _SAME_START)) and not says(_A_CARD, hit.context)
    went_on = log.between(_WORKS, line + 1, line + _SAME_START)
    return bool(went_on) and (says(_PROBING, hit.context) or (optional and says(_WARNED, hit.text)))


def _ends_the_load(hit: Hit, log: Log) -> bool:
    """llama.cpp calls this normal, and it is, unless the draft model was loaded as the main one."""
    return says(_NEEDS_A_MAIN_MODEL, hit.text) and bool(log.between(_NO_CONTEXT, hit.line + 1, hit.line + 1))


def _comes_of_a_shutdown(hit: Hit, log: Log) -> bool:
    """vLLM's own way of stopping prints this. What made it stop is in an earlier line."""
    line = hit.line
    if log.between(_KILLS_ITSELF, line - _SHUTDOWN, line - 1) and says(_SHELLS_KILLED, hit.text):
        return True
    if log.between(_SHUTTING_DOWN, line - _SAME_START, line):
        # A traceback's heading follows the line that names its error.
        first = line - 1 if "Traceback" in hit.text else line
        if says(_CLOSED_SOCKET, hit.context) or log.between(_CLOSED_SOCKET, first, line):
            return True
    return bool(log.between(_TOLD_TO_STOP, line - _SHUTDOWN, line)) and not _gives_a_reason(hit)


def _gives_a_reason(hit: Hit) -> bool:
    """It names an error other than those with which vLLM notices its own shutdown."""
    return says(r"(?-i:\wError|\w\x20error):\x20", hit.text) and not says("EngineDeadError|CancelledError", hit.text)


def _is_cut_off(hit: Hit, log: Log) -> bool:
    """The traceback ends before its error, whose words may stand in this line too."""
    return bool(log.ending) and log.ending[-1].line - hit.line < _LISTED_AFTER


def last_alive(log: Log) -> int:
    """The last line that only a running program prints, or 0."""
    return hit.line if (hit := log.last(ALIVE)) else 0


def is_last_word(hit: Hit, log: Log) -> bool:
    """The log ends soon after it, and the program does not get any further."""
    end = log.ending[-1].line if log.ending else None
    return end is not None and end - hit.line <= _LAST_WORDS and not log.between(FINISHED, hit.line, end)


def harmless_lines(log: Log) -> tuple[Harmless, ...]:
    """The first line of each kind that is harmless wherever it stands."""
    firsts = [(log[pattern][0], why) for pattern, why in _always().items() if log[pattern]]
    firsts = [(hit, why) for hit, why in firsts if not (says(_NOT_FOR_LACK, hit.text) and is_last_word(hit, log))]
    firsts = [(hit, why) for hit, why in firsts if not _ends_the_load(hit, log)]
    return tuple(Harmless(hit.line, " ".join(hit.text.split()), why) for hit, why in firsts)
