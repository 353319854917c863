"""What a log shows of the machine, as the same snapshot that a probe fills."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from doctor.evidence.gpu.libraries import role_of
from doctor.evidence.known import Evidence, Fact
from doctor.evidence.log import marks, prose, speeds
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import QUOTA, Hit, Log
from doctor.evidence.search_path import SONAMES, folder_of, kind_of
from doctor.evidence.snapshot import Host, Library, Snapshot, Wsl
from engine.driver.records import CudaDevice, CudaProbe, NvmlProbe
from feed.hardware import lookup
from feed.hardware.device import Device, Vendor, Version

_CAPABILITY = (
    r"(?:compute capability(?: detected| \(CC\))?|cuda capability|\bcompute=|\bcc=)[\s:(]*(\d\d?\.\d)\b"
    r"|(?:CUDA capability |initialized on .*\()(sm_\d+)"
)
_A_REQUIREMENT = (
    r"minimum|requires|at least|or (?:higher|greater|above|later)|must |Radeon|Instinct|library=(?:Vul|Met)"
)
_PRODUCT = r"\b((?:Quadro\x20)?[RG]TX\x20?(?:PRO\x20|A)?\d\d\d\d?M?(?:\x20Ada)?|Tesla\x20[A-Z]\d+|[AHBV][12]00|GB10)\b"
_GEFORCE = re.compile(r"\b[RG]TX ?[1-5]0([5-9])0")
_MOST_OF_A_90, _MOST_OF_THE_OTHERS = 32 << 30, 16 << 30
# AMD's chips, as a device's own line names them. Lists of what a build supports do not count.
_RADEON = (
    r"\b(RX\x20?\d\d\d\d?[MS]?|Radeon(?:\(TM\))?\x20(?:VII|\d\d\d\d?[MS])|MI\d\d\d?)\b"
    r"|(?:\b(?:compute|gpu_type|gfx|HCC_AMDGPU_TARGET)=|Name:\x20+|GPU arch\x20?:\x20|Graphics,\x20|\w\x20\()"
    r"(gfx\d[0-9a-f]{2,3})\b"
)
_CLAIMED = r"Device \d+: AMD Radeon (RX\x20\d{4})[\w\x20]*, gfx(\d\d)(\d)(\d)\b"
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# The fields of an issue's form, with the answer on the same line or below.
_GPU_FIELD = r"\bGPU(?:\x20vendor)?(?:\**:\**|<EOL>) "
_OS_FIELD = r"\b(?:OS|Operating\x20systems?)(?:\**[:?]\**|<EOL>) "
_MAKERS: dict[Vendor, str] = {
    "nvidia": rf"GeForce|Quadro|\bNVIDIA\x20(?:[A-Z]+\d|RTX|CUDA\x20toolkit|GPU\x20detected)|{_GPU_FIELD}NVIDIA",
    "amd": rf"{_GPU_FIELD}AMD\b|\bgfx\d[0-9a-f][0-9a-f]+\b|Radeon|AMD Instinct|\bradv\b|\bRX\x20?\d\d\d\d?\b"
    r"|\bAMD\x20\d\d0M\b|Ryzen\x20AI\x20Max|Strix\x20Halo",
    "intel": rf"{_GPU_FIELD}Intel|Intel(?:\(R\))? (?:Arc\b|Iris|UHD)|\bArc(?:\(TM\))?\x20[AB]\d\d\d",
    "apple": rf"{_GPU_FIELD}Apple|Apple\x20M\d|ggml_metal|library=metal|offload to metal"
    r"|\bMac(?:Book(?:\x20(?:Pro|Air))?|\x20mini|\x20Studio)?\x20\(?M[1-9]\b"
    r"|\bM[1-9]\x20(?:Pro|Max|Ultra|Mac)(?:<EOL>|[^\w\x20]|\x20(?:[^sn]|s[^s]|n[^v]))",  # not an SSD or NVMe disk
}
# Every Mac with such a processor has a GPU.
_ARM = r"\bNEON = 1|arm64-apple-darwin|Darwin arm64|macosx_\w+_arm64"
_NO_NVIDIA = r"\bNo NVIDIA GPU detected"
# These show only whose GPU the software was meant for.
_BACKENDS: dict[Vendor, str] = {
    "nvidia": r"CUDA\d|(?:library=|inference=|offload to |-DGGML_|-DLLAMA_)cu(?:da|blas)|[-+_]cu(?:da-?)?1\d"
    r"|--gpus all|usecublas|CUDA_VISIBLE_DEVICES[=:](?:\d|GPU-)",
    "amd": r"ROCm\d|ROCm devices|(?:ROCm|HIP) error|hipError|amdgpu \d|library=rocm|offload to rocm|\+rocm|:rocm\b"
    r"|hipGetLastError|\bHSA_STATUS_|by GPU node-\d|rocBLAS error|initialize ROCm|ROCk module|detected platform rocm"
    r"|No HIP GPUs|from .*libamdhip64|--llamacpp\x20rocm"
    r"|(?:HSA_OVERRIDE_GFX_VERSION|HIP_VISIBLE_DEVICES)[=:]\x22?\d",
    "intel": r"SYCL\d|library=oneapi|ggml.sycl|level_zero|\b(?:PI|UR_RESULT|ZE_RESULT)_ERROR|\+xpu|ipex.llm|XPU device"
    r"|with XPU enabled|OLLAMA_INTEL_GPU[=:\x20\x22]+(?:1|true)",
}
_COUNT = r"found (\d+) (?:CUDA|ROCm) devices|\b(?:nranks|tensor.parallel.size|world.size)[=\x20](\d+)"
_INDEX = r"- (?:CUDA|ROCm)(\d+) :|using device (?:CUDA|ROCm)(\d+)|\| (\d+)\x20\x20(?:NVIDIA|Tesla|GeForce|Quadro)"
DRIVER = r"(?:Driver(?: Version)?|KMD Version|Kernel Module(?: for \w+)?)[\s:=*`]*(\d\d\d\.\d+(?:\.\d+)?)\b"
_DRIVER_CUDA = (
    r"NVIDIA-SMI.*CUDA (?:UMD )?Version: (\d\d?\.\d)|\bdriver=(1\d\.\d)\b|CUDA driver version[\s:=-]+(\d\d?\.\d)\b"
    r"|too old \(found version (\d\d\d\d\d?)\)"
)
_SMI = r"NVIDIA-SMI (\d+\.[\d.]+)"
_TOOLKIT = (
    r"compilation tools, release (\d\d?\.\d)|compiler identification is NVIDIA (\d\d?\.\d)|cuda[-/\\]v?(\d\d\.\d)"
    r"|(?:cuda-?toolkit|pytorch-cuda)==?(\d\d?\.\d)|\bnvcc\W+V?(\d\d\.\d)\b"
)
_LIBRARY = r"((?:/[\w./+-]*)?\blib(?:cuda|nvidia-ml|nvidia-ptxjitcompiler|nvidia-nvvm)\.so(?:\.\d+)*)(\*?)"
_WSL = (
    r"microsoft-standard|(?:^|[\s(\[,\x22])WSL\x20?2?(?:[\s).,:\]]|$)|/mnt/[c-e]/|/dev/dxg|/usr/lib/wsl/[\w./]*\*?"
    r"|Windows Subsystem for Linux|@(?:DESKTOP|LAPTOP)-\w+:[~/]"
)
_NOT_WSL = r"/wsl/\S*\*|wsl\W+(?:false|no\b)|(?:not|no|without) (?:using |in |on )?wsl|\[\x20\] wsl|ENOENT"
_SYSTEMS = {
    "windows": (
        r"\b[A-Z]:(?:\\\\?|/)\w\w|\.dll\b|\.exe\b|WinError|\bon Windows|Windows\x201[01]|_windows\.go|MSVC"
        rf"|DLL load failed|0xc0000|{_OS_FIELD}Windows|(?:<BOL>|,\x20)Windows,\x20"
    ),
    "macos": r"(?:^|[\s'\x22=(])/(?:Users|Applications)/|\.dylib|darwin|macOS|/opt/homebrew|MPS backend|"
    + r"MacBook|\bMac\x20(?:mini|Studio|M\d)|"
    + rf"{_OS_FIELD}Mac|{_MAKERS['apple']}",
    "linux": (
        r"/(?:usr|home|lib|lib64|root|var)/|\.so\b|systemd|systemctl|journalctl|ollama\[\d+\]|Ubuntu|linux-gnu"
        rf"|NVRM|/dev/(?:kfd|dri)|{_OS_FIELD}Linux|{marks.PACKAGES_APART}|\b(?:Fedora|Debian|Linux\x20Mint)\b"
    ),
}
_CONTAINER = (
    r"\bdocker\b|\bpodman\b|kubectl|kubernetes|containerd|nvidia-container|apptainer|singularity|root@[0-9a-f]{12}\b"
    r"|^[\w.-]+[-_]\d\x20+\|\x20|^ollama\x20+\|\x20|\bin(?:side)? (?:a|the|my) container\b|\blxc\b"
    # What the usual images set, and where they keep their files.
    r"|NVIDIA_VISIBLE_DEVICES=|LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib|APIServer pid=1\)|[\s\x22]/vllm-workspace"
    r"|[\s\x22]/opt/venv/|\bramalama\x20(?:run|serve)"
    r"|/app/(?:libggml|llama-)|/usr/bin/ollama runner .*--model /root/|0\.0\.0\.0:11434.*OLLAMA_MODELS:/root/\.ollama"
)
_KUBERNETES = r"kubectl|kubernetes|\bk[38]s\b|nvidia\.com/gpu:|\b(?:GKE|OpenShift)\b"
# ollama names JetPack and Tegra's folders on any Arm machine.
_JETSON = r"\bJetson\b|\bJetPack\x20\d|Device \d: (?:Orin|Xavier)|\d-tegra\b|\bL4T\b|NvMapMem|NvRmMem|=jetpack\d"
_VARIABLE = (
    r"\b((?:CUDA|NVIDIA|HIP|ROCR|GGML_VK)_VISIBLE_DEVICES|CUDA_(?:DISABLE|FORCE)_PTX_JIT|GGML_CUDA_P2P|LD_LIBRARY_PATH"
    r"|HSA_OVERRIDE_GFX_VERSION|OLLAMA_LLM_LIBRARY)(=|:|\W\] = |\x20=\x20)([^\s`\]]*)"
)
# collect_env asks nvidia-smi for it.
_NO_DRIVER = r"Nvidia driver version : Could not collect"

_PATTERNS = (
    *(_CAPABILITY, _PRODUCT, _COUNT, _INDEX, DRIVER, _DRIVER_CUDA, _SMI, _TOOLKIT, _WSL, _CONTAINER, _VARIABLE),
    *(_RADEON, _CLAIMED, _ARM, _NO_DRIVER, _KUBERNETES, _JETSON, *speeds.PATTERNS, *marks.PATTERNS),
    *(*_MAKERS.values(), *_BACKENDS.values(), *_SYSTEMS.values()),
)
QUOTAS = dict.fromkeys(_PATTERNS, QUOTA) | {_LIBRARY: 500}


def machine_in(log: Log) -> Evidence:
    driver, smi = log.first(DRIVER), log.first(_SMI)
    cuda = version_in(log[_DRIVER_CUDA])
    if driver and not cuda and (supported := lookup.cuda_for_driver(driver.value)):
        cuda = Fact(supported, driver.source)
    two_numbers = _two_numbers(smi, driver)
    wsl = next((hit for hit in prose.stated(log[_WSL]) if not says(_NOT_WSL, hit.text)), two_numbers)
    pod, jetson = marks.stated(log, _KUBERNETES), marks.stated(log, _JETSON)
    container, manager = pod or marks.stated(log, _CONTAINER), "kubernetes" if pod else "container"
    variables, libraries = _variables(prose.stated(log[_VARIABLE])), _libraries(log[_LIBRARY])
    system = "linux" if wsl or jetson else next((name for name, pattern in _SYSTEMS.items() if log[pattern]), "unknown")
    gpus = _gpus(log, [hit for hit in (driver, smi, jetson, *libraries.values()) if hit])
    archs = [gpu.value.arch for gpu in gpus if gpu.value.arch and gpu.value.vendor == "nvidia"]
    env = {name: hit.groups[2].strip("\"'\\;.,") for name, hit in variables.items()}
    if _OVERRIDE not in env and (claim := next(filter(_is_overridden, log[_CLAIMED]), None)):
        env[_OVERRIDE], variables[_OVERRIDE] = ".".join(claim.groups[1:]), claim
    snapshot = Snapshot(
        host=Host(
            platform=f"{system}-x86_64",
            wsl=Wsl(version=2, dxg=True) if wsl else None,
            container=manager if container else None,
            jetson="Tegra" if jetson else None,
        ),
        env=env,
        libraries=tuple(libraries),
        cuda=CudaProbe(
            api_version=1000 * cuda.value[0] + 10 * cuda.value[1] if cuda else None,
            devices=tuple(CudaDevice(index=index, arch=arch) for index, arch in enumerate(archs)),
            loaded=_loaded(libraries, driver),
        ),
        nvml=NvmlProbe(driver=driver.value if driver else None),
    )
    shown = {
        "driver": driver,
        "smi": smi,
        "no-smi": None if driver or smi else log.first(_NO_DRIVER),
        "foreign-smi": two_numbers if two_numbers and driver and _branches_differ(two_numbers, driver) else None,
        "wsl": wsl,
        "container": container,
        "jetson": jetson,
        "rocm": marks.stated(log, _BACKENDS["amd"]),
        "sycl": marks.stated(log, _BACKENDS["intel"]),
        "cluster": None if pod else marks.stated(log, marks.CLUSTER),
        **marks.marks_in(log),
        **variables,
        **{library.path: hit for library, hit in libraries.items()},
    }
    counts = [hit.number or 0 for hit in log[_COUNT]] + [len({hit.value for hit in log[_INDEX]})]
    return Evidence(
        machine=snapshot,
        probed=False,
        gpus=gpus,
        gpu_count=max(counts) or None,
        vram_at_most=_most_memory(gpus[0]) if gpus else None,
        toolkit=version_in(log[_TOOLKIT]),
        slowdown=speeds.slowdown(log),
        sources={name: hit.source for name, hit in shown.items() if hit} | ({"cuda": cuda.source} if cuda else {}),
    )


def as_started(machine: Evidence, run: Log) -> Evidence:
    """Any run may show the machine's parts, but each has its own variables."""
    own = machine_in(run)
    sources = {name: each for name, each in machine.sources.items() if name not in machine.machine.env} | own.sources
    return replace(machine, machine=replace(machine.machine, env=own.machine.env), sources=sources)


def version_in(hits: list[Hit]) -> Fact[Version] | None:
    """CUDA's version, as 12.8, as a wheel's 128, or as the driver's 12080."""
    if not hits:
        return None
    word = hits[0].value
    if word.isdecimal() and len(word) > 3:
        return Fact((int(word) // 1000, int(word) % 1000 // 10), hits[0].source)
    major, _, minor = re.sub(r"^(\d\d)(\d)$", r"\1.\2", word).partition(".")
    return Fact((int(major), int(minor or 0)), hits[0].source)


def _two_numbers(smi: Hit | None, driver: Hit | None) -> Hit | None:
    """Only in WSL does nvidia-smi show a Linux number for itself beside the two-part number of a Windows driver."""
    if smi and driver and smi.line == driver.line and smi.value != driver.value:
        return smi if re.fullmatch(r"\d{3}\.\d\d", driver.value) else None
    return None


def _branches_differ(tool: Hit, driver: Hit) -> bool:
    """A Windows driver's number runs a few ahead of its branch, as 537.42 does of 535."""
    return abs(int(tool.value.partition(".")[0][:4]) - int(driver.value.partition(".")[0])) >= 10


def _gpus(log: Log, nvidia_driver: list[Hit]) -> tuple[Fact[Device], ...]:
    """One for each of NVIDIA's and AMD's architectures, and one for each other maker."""
    found: dict[str, Fact[Device]] = {}
    for hit in log[_CAPABILITY]:
        # ggml once printed a "compute capability" for AMD's cards too.
        if not says(_A_REQUIREMENT, hit.context):
            arch = "sm_" + hit.value.lower().removeprefix("sm_").replace(".", "")[:3]
            found.setdefault(arch, Fact(lookup.device_of(arch), hit.source))
    # A product's name counts only where no driver gave a capability.
    for name, hit in {hit.value: hit for hit in reversed([] if found else log[_PRODUCT])}.items():
        if named := lookup.arch_for_name(name):
            found[named] = Fact(lookup.device_of(named, name), hit.source)
    gpus = sorted(found.values(), key=lambda gpu: gpu.source.line)
    makers = {vendor: log[pattern] for vendor, pattern in _MAKERS.items()}
    makers["nvidia"] = [hit for hit in makers["nvidia"] if not says(_NO_NVIDIA, hit.text)]
    # ollama's search for libraries lists NVIDIA's on any machine that has them.
    makers["nvidia"] = [] if gpus else makers["nvidia"] or nvidia_driver
    if radeons := _radeons(log):
        gpus, makers["amd"] = [*gpus, *radeons], []
    if not gpus and not any(makers.values()):
        makers = {vendor: log[pattern] for vendor, pattern in _BACKENDS.items()}
        if log[_SYSTEMS["macos"]] and log[_ARM] and not (log[_SYSTEMS["windows"]] or log[_CONTAINER]):
            makers = {"apple": log[_ARM]}
    return (*gpus, *(Fact(Device(vendor=vendor, arch=""), hits[0].source) for vendor, hits in makers.items() if hits))


def _most_memory(gpu: Fact[Device]) -> Fact[int] | None:
    if not (card := _GEFORCE.search(gpu.source.text)):
        return None
    return Fact(_MOST_OF_A_90 if card[1] == "9" else _MOST_OF_THE_OTHERS, gpu.source)


def _radeons(log: Log) -> list[Fact[Device]]:
    """A product's name beats a target in its line, which may be the one that an override claims."""
    lines = {hit.line: hit for hit in reversed(log[_RADEON])}
    archs = {lookup.arch_for_name(hit.value) if hit.groups[0] else hit.value.lower(): hit for hit in lines.values()}
    return [Fact(lookup.device_of(arch), hit.source) for arch, hit in archs.items() if arch and arch.startswith("gfx")]


def _is_overridden(device: Hit) -> bool:
    """llama.cpp does not log its environment, but shows the target that ROCm was told beside the card's own name."""
    name, generation = device.groups[:2]
    arch = lookup.arch_for_name(name)
    return bool(arch and not arch.startswith(f"gfx{generation}"))


def _libraries(hits: Iterable[Hit]) -> dict[Library, Hit]:
    """The driver's libraries that the log shows to exist."""
    found: dict[Library, Hit] = {}
    for hit in hits:
        path, wildcard = hit.groups
        if (kind := kind_of(path)) and not wildcard and not says("ENOENT|No such file|not found", hit.context):
            version = re.search(r"\.so\.(\d{3}\.[\d.]+)$", path)
            role = role_of(path, path)
            library = Library(kind=kind, path=path, real=path, route="other", role=role, version=version and version[1])
            found.setdefault(library, hit)
    # A bare name, or a link beside a file that has a version, is that file.
    versioned = {(each.kind, folder) for each in found if each.version for folder in ("", folder_of(each.path))}
    return {
        each: hit for each, hit in found.items() if each.version or (each.kind, folder_of(each.path)) not in versioned
    }


def _loaded(libraries: Iterable[Library], driver: Hit | None) -> tuple[str, ...]:
    """A log does not say which copy was loaded: take the driver's own libcuda if it shows, and the last JIT library."""
    cudas = [each for each in libraries if each.kind == "cuda" and each.role != "stub"]
    cudas.sort(key=lambda each: (not driver or each.version != driver.value, each.version is None))
    jits = sorted((each for each in libraries if each.kind == "jit"), key=lambda each: each.role != "wsl")
    return (cudas[0].path if cudas else SONAMES["cuda"], *(each.path for each in jits[-1:]))


def _variables(hits: Iterable[Hit]) -> dict[str, Hit]:
    # ollama lists every variable that it knows as `NAME:`, set or not.
    return {
        hit.groups[0].upper(): hit
        for hit in hits
        if hit.groups[1] != ":" or (hit.groups[2] and not re.match(r"[A-Za-z_]+:", hit.groups[2]))
    }
