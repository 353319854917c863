"""Places a machine's driver libraries, and works out what each copy does when it meets that machine's kernel."""

from tests.support.lab.devices import module_loaded, reachable_gpus
from tests.support.lab.driver import driver_settings, fault_settings, install_library, write_library
from tests.support.lab.hardware import branch, find_card
from tests.support.lab.system import DISTROS, home_of

WSL_LIB = "/usr/lib/wsl/lib"
WSL_STORE = "/usr/lib/wsl/drivers/nvmdsi.inf_amd64_4f1c9b0e7a52d368"
NIX_STORE = "/nix/store/7kq2m9xw4c1vbd58hzf0r6yjn3lgs8pa-nvidia-x11"


def write_libraries(tree, machine):
    if machine.driver.parts and machine.gpus and machine.host != "wsl1":
        (_write_windows_driver if machine.on_windows else _write_linux_driver)(tree, machine)
    for libraries in machine.libraries:
        _write_more(tree, machine, libraries)


def _settings(machine, version):
    cache = f"{home_of(machine.user)}/.nv/ComputeCache"
    return driver_settings(version, machine.driver, reachable_gpus(machine), cache)


def _linux_settings(machine, version, compat=False):
    """A Linux driver's libraries need its device nodes, which WSL never has, and a kernel module of their version."""
    settings = _settings(machine, version) | {"control_node": "/dev/nvidiactl", "uvm_node": "/dev/nvidia-uvm"}
    kernel = machine.driver.kernel or machine.driver.version
    faults = machine.driver.faults
    if module_loaded(machine) and version != kernel:
        faults = {"cuInit": 803, "nvmlInit": 18}
        if compat and branch(version) > branch(kernel):
            geforce = any("GeForce" in find_card(gpu.card).name for gpu in machine.gpus)
            faults = {"cuInit": 804} if geforce else {}
    return settings | fault_settings(faults)


def _install(tree, folder, part, settings, package):
    names = install_library(tree.folder(folder), part, settings)
    if package:
        tree.packages[package, settings["version"]] += [f"{folder}/{name}" for name in names]


def _list_for_ldconfig(tree, name, folder):
    tree.write(f"/etc/ld.so.conf.d/{name}", f"{folder}\n")


def _write_linux_driver(tree, machine):
    driver, distro = machine.driver, DISTROS[machine.distro]
    settings = _linux_settings(machine, driver.version)
    folder = driver.folder or distro.libraries
    package = distro.driver_package.format(branch=branch(driver.version)) if machine.host == "native" else ""
    if machine.distro == "nixos":
        folder = f"{NIX_STORE}-{driver.version}/lib"
        settings["own_jit"] = f"{folder}/libnvidia-ptxjitcompiler.so.1"  # Nix gives libcuda a RUNPATH.
        tree.link("/run/opengl-driver", folder.removesuffix("/lib"))
    elif not driver.unlisted:
        _list_for_ldconfig(tree, "nvidia.conf", folder)
    for part in driver.parts:
        _install(tree, folder, part, settings | {"needs_glibc": part == "cuda" and driver.needs_glibc}, package)


def _write_windows_driver(tree, machine):
    """Nothing here carries a version in its name, and the shim's three names are copies, not links."""
    driver = machine.driver
    settings = _settings(machine, driver.build or driver.version) | fault_settings(driver.faults)
    settings |= {"control_node": "/dev/dxg", "own_jit": f"{WSL_STORE}/libnvidia-ptxjitcompiler.so.1"}
    shim = {"store": f"{WSL_STORE}/libcuda.so.1.1"}
    for name, part in {
        "libcuda.so.1.1": "cuda",
        "libnvidia-ml.so.1": "nvml",
        "libnvidia-ptxjitcompiler.so.1": "jit",
    }.items():
        if part in driver.parts:
            write_library(tree / WSL_STORE / name, part, settings)
    write_library(tree / WSL_STORE / "libcuda_loader.so", "front", shim)
    for number, build in enumerate(driver.old_stores):
        # One sorts before the active folder, and the next after it.
        old = f"/usr/lib/wsl/drivers/{('nvltsi', 'nvmii')[number % 2]}.inf_amd64_{number:016x}"
        write_library(tree / old / "libcuda.so.1.1", "cuda", _settings(machine, build) | {"fault.cuInit": 100})
        write_library(tree / old / "libnvidia-ptxjitcompiler.so.1", "jit", {"version": build})
    # Docker Desktop mounts the store, and puts the shim among the container's own libraries.
    folder = DISTROS[machine.distro].libraries if machine.host == "docker-desktop" else WSL_LIB
    for name in ("libcuda.so", "libcuda.so.1", "libcuda.so.1.1"):
        write_library(tree / folder / name, "front", shim)
    write_library(tree / folder / "libnvidia-ml.so.1", "nvml", settings)
    if not driver.unlisted:
        _list_for_ldconfig(tree, "ld.wsl.conf", folder)


def _write_more(tree, machine, libraries):
    folder = libraries.folder or DISTROS[machine.distro].libraries
    extras = fault_settings(libraries.faults) | {"trace": libraries.trace}
    for part in libraries.parts:
        if part.startswith("stub"):
            write_library(tree.folder(folder) / "libcuda.so", "front", extras)
            if part == "stub-as-driver":
                tree.link(f"{folder}/libcuda.so.1", "libcuda.so")
            if libraries.package:
                tree.packages[libraries.package, libraries.version].append(f"{folder}/libcuda.so")
        else:
            settings = _linux_settings(machine, libraries.version, libraries.compat) | extras
            _install(tree, folder, part, settings, libraries.package)
    if libraries.ldconfig:
        _list_for_ldconfig(tree, libraries.ldconfig, folder)
