"""What a machine's kernel shows of its GPUs: the PCI bus, modules and device nodes."""

from tests.support.lab.driver import gpu_bus, gpu_uuid
from tests.support.lab.hardware import find_card
from tests.support.lab.system import kernel_release

NVIDIA, AMD, INTEL, MICROSOFT = 0x10DE, 0x1002, 0x8086, 0x1414
VGA, CONTROLLER_3D, AUDIO, HOST_BRIDGE, OTHER_BRIDGE = 0x030000, 0x030200, 0x040300, 0x060000, 0x068000
FLAVOURS = {"open": "Open Kernel Module for x86_64", "proprietary": "x86_64 Kernel Module"}
BOUND_AS = {"open": "nvidia", "proprietary": "nvidia", "nova_core": "NovaCore", "none": None}


def module_loaded(machine):
    return not machine.on_windows and machine.driver.module in FLAVOURS


def reachable_gpus(machine):
    """The GPUs that the kernel module drives: the proprietary one refuses Blackwell."""
    closed = machine.driver.module == "proprietary" and not machine.on_windows
    return [gpu for gpu in machine.gpus if not (closed and find_card(gpu.card).arch >= 100)]


def _add_pci(tree, address, vendor, device, kind, driver=None, silent=False):
    folder = f"/sys/devices/pci0000:00/{address}"
    config = b"\xff" * 64 if silent else (vendor | device << 16).to_bytes(64, "little")
    files = {"vendor": f"{vendor:#06x}", "device": f"{device:#06x}", "class": f"{kind:#08x}", "config": config}
    tree.write_all(folder, files | {"power/runtime_status": "active"})
    tree.link(f"/sys/bus/pci/devices/{address}", f"../../../devices/pci0000:00/{address}")
    if driver:
        tree.folder(f"/sys/bus/pci/drivers/{driver}")
        tree.link(f"{folder}/driver", f"../../../bus/pci/drivers/{driver}")


def _add_module(tree, proc, name):
    tree.write(f"/sys/module/{name}/initstate", "live\n")
    with (proc / "modules").open("a") as modules:
        modules.write(f"{name} 2121728 0 - Live 0x0000000000000000\n")


def _add_node(tree, name):
    """A plain file: only its presence and permissions matter, and it can never lead to a real device."""
    tree.write(f"/dev/{name}", mode=0o666)


def write_devices(tree, proc, machine):
    if machine.on_windows:
        if machine.host != "wsl1":
            _add_pci(tree, "5d3a:00:00.0", MICROSOFT, 0x008E, CONTROLLER_3D, "dxgkrnl")
            _add_node(tree, "dxg")
        return
    _add_pci(tree, "0000:00:00.0", INTEL, 0xA700, HOST_BRIDGE)
    _add_pci(tree, "0000:00:02.0", INTEL, 0xA780, VGA, "i915")
    if machine.gpus:
        _write_nvidia_cards(tree, machine)
        _write_nvidia_modules(tree, proc, machine)
    if machine.amd:
        _write_amd(tree, proc, machine.amd)


def _write_nvidia_cards(tree, machine):
    bound = BOUND_AS.get(machine.driver.module, machine.driver.module)
    for index, gpu in enumerate(machine.gpus):
        card, slot = find_card(gpu.card), f"0000:{gpu_bus(index):02x}:00"
        if not card.pci_id:
            continue
        desktop = "GeForce" in card.name
        _add_pci(tree, f"{slot}.0", NVIDIA, card.pci_id, VGA if desktop else CONTROLLER_3D, bound, silent=gpu.lost)
        if desktop:
            _add_pci(tree, f"{slot}.1", NVIDIA, 0x22BA, AUDIO, "snd_hda_intel")
    if machine.nvswitch:
        _add_pci(tree, "0000:f0:00.0", NVIDIA, 0x22A3, OTHER_BRIDGE, "nvidia-nvswitch")
        _add_node(tree, "nvidia-nvswitch0")
        _add_node(tree, "nvidia-nvswitchctl")


def _write_nvidia_modules(tree, proc, machine):
    driver = machine.driver
    if driver.parts and machine.host == "native" and machine.distro != "nixos":
        folder = f"/usr/lib/modules/{driver.built_for or kernel_release(machine)}"
        tree.write(f"/usr/lib/modules/{kernel_release(machine)}/modules.dep", "kernel/fs/ext4/ext4.ko:\n")
        tree.write(f"{folder}/updates/dkms/nvidia.ko", f"\0version={driver.on_disk or driver.version}\0")
        tree.write(f"{folder}/modules.dep", "kernel/fs/ext4/ext4.ko:\nupdates/dkms/nvidia.ko:\n")
    if not module_loaded(machine):
        if driver.module != "none":
            _add_module(tree, proc, driver.module.replace("-", "_"))
        return
    version = driver.kernel or driver.version
    for module in ("nvidia", "nvidia_uvm") if driver.uvm else ("nvidia",):
        _add_module(tree, proc, module)
        tree.write(f"/sys/module/{module}/version", f"{version}\n")
    banner = (
        f"NVRM version: NVIDIA UNIX {FLAVOURS[driver.module]}  {version}  Release Build\nGCC version:  gcc 13.3.0\n"
    )
    proc.write("driver/nvidia/version", banner)
    _add_node(tree, "nvidiactl")
    if driver.uvm:
        _add_node(tree, "nvidia-uvm")
    for index, gpu in enumerate(machine.gpus):
        information = (
            f"Model: \t\t {find_card(gpu.card).name}\nGPU UUID: \t {gpu_uuid(index)}\nDevice Minor: \t {index}\n"
        )
        proc.write(f"driver/nvidia/gpus/0000:{gpu_bus(index):02x}:00.0/information", information)
        _add_node(tree, f"nvidia{index}")


def _write_amd(tree, proc, gpus):
    nodes = "/sys/devices/virtual/kfd/kfd/topology/nodes"
    _add_module(tree, proc, "amdgpu")
    _add_node(tree, "kfd")
    tree.link("/sys/class/kfd/kfd", "../../devices/virtual/kfd/kfd")
    tree.write(f"{nodes}/0/properties", "cpu_cores_count 16\nsimd_count 0\ngfx_target_version 0\ndrm_render_minor 0\n")
    for index, gpu in enumerate(gpus):
        properties = {
            "cpu_cores_count": 0,
            "simd_count": 128,
            "gfx_target_version": gpu.gfx_target_version,
            "vendor_id": AMD,
            "device_id": gpu.pci_id,
            "drm_render_minor": 128 + index,
        }
        files = {
            "properties": "\n".join(f"{key} {value}" for key, value in properties.items()),
            "mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {gpu.mib << 20}",
        }
        tree.write_all(f"{nodes}/{index + 1}", files)
        _add_pci(tree, f"0000:{0xE0 + index:02x}:00.0", AMD, gpu.pci_id, VGA, "amdgpu")
        _add_node(tree, f"dri/renderD{128 + index}")
