"""ds4's `ds4-server`, an engine for DeepSeek V4 alone. It places the weights itself."""

import re
from collections.abc import Sequence

from engine.adapters.base import Adapter, Command, GpuUse, Launch
from engine.models.model import Model

_ARCHITECTURE = "deepseek4"
_REPOSITORY = "antirez/deepseek-v4-gguf"
_BACKEND_FLAGS = {"cpu": ["--cpu"], "cuda": ["--cuda"], "metal": ["--metal"]}
_GPU_STARTED = re.compile(r"ds4: (?:cuda|metal|rocm) backend initialized.*", re.IGNORECASE)


class Ds4(Adapter):
    name = "ds4"
    programs = ("ds4-server",)
    ready_path = "/v1/models"
    loads_any_gguf = False

    def refusal(self, model: Model) -> str | None:
        if model.shape.architecture != _ARCHITECTURE:
            return f"ds4 loads only its own DeepSeek V4 files ({_ARCHITECTURE}), not {model.shape.architecture}"
        if model.estimated and model.repo != _REPOSITORY:
            return f"of the catalog's models, ds4 loads only those of {_REPOSITORY}"
        return None

    def command(self, launch: Launch) -> Command:
        arguments = ["--model", str(launch.model), "--ctx", str(launch.plan.context)]
        arguments += ["--host", launch.endpoint.host, "--port", str(launch.endpoint.port)]
        arguments += _BACKEND_FLAGS.get(launch.backend, [])
        # Its Metal kernels are read from source files beside the program, relative to the working folder.
        cwd = launch.program.parent if launch.backend == "metal" else None
        return Command([*arguments, *launch.flags], launch.env, cwd)

    def gpu_use(self, launch: Launch, log: str) -> GpuUse:
        started = _GPU_STARTED.search(log)
        return GpuUse(bool(started), started[0] if started else "its log reports no GPU back end")

    def asks_for_cpu(self, flags: Sequence[str]) -> bool:
        return "--cpu" in flags or "--backend cpu" in " ".join(flags)

    def refuses_gpu(self, log: str) -> bool:
        return "backend unavailable" in log
